"""List the targets, and check that one answers and works."""

import shutil
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from compressnas.devices.targets import Target, TargetName, read_target, shipped_targets
from compressnas.errors import TargetError

if TYPE_CHECKING:
    from compressnas.devices.base import Device


def _needs(name: str, target: Target) -> str | None:
    """What is missing, as far as can be seen without connecting."""
    if target.transport == "ssh":
        return f"give its address, as ssh://USER@HOST/{name}" if shutil.which("ssh") else "install OpenSSH's client"
    if target.transport == "adb" and not (shutil.which("adb") and find_spec("ziglang")):
        return "install the `android` extra" if shutil.which("adb") else "install Android's platform tools"
    if target.transport == "adb":
        return f"connect a phone, and check it with `compressnas targets {name}`"
    if target.runtime == "tensorrt" and not (shutil.which("nvidia-smi") and find_spec("tensorrt")):
        return "install the `tensorrt` extra" if shutil.which("nvidia-smi") else "there is no NVIDIA driver here"
    return None


def _self_test(device: "Device") -> list[dict[str, Any]]:
    """A small network in each precision: its outputs, its time, and that its profile can be traced to its layers."""
    from compressnas.core.measuring import run_here
    from compressnas.devices.base import TOLERANCES, relative_error
    from compressnas.execution.network import Network
    from compressnas.graph.storage import from_bytes
    from compressnas.latency import profiling, timing
    from compressnas.precision.calibration import calibrate
    from compressnas.precision.lower import lowered

    (original, feed), rows = profiling.reference(), []
    model = from_bytes(original)
    expected, calibration = run_here(original)(feed), calibrate(Network(model), [feed])
    for precision in ("fp32", *device.capabilities.precisions):
        content = lowered(model, precision, set(), calibration, True, device.capabilities.int8_form == "symmetric")
        error = relative_error(device.load(content, feed)(feed), expected)
        if error > TOLERANCES[precision]:
            raise TargetError(f"The target's {precision} outputs are {error:.0%} off; leave it out of `precisions`.")
        rows.append(
            {"precision": precision, "latency_ms": timing.measure(device, content, feed, 0.3).value, "error": error}
        )
    if not any(profiling.tag("", 0) in kernel.name for kernel in device.profile((original, feed), (original, feed))[0]):
        raise TargetError("The target's profile names none of the layers, so no table can be measured there.")
    return rows


def _checked(name: TargetName, self_test: bool, ort_library: TargetName | None) -> dict[str, Any]:
    from compressnas.devices.opening import open_device

    with open_device(name, ort_library=ort_library) as device:
        state = device.board.state
        return {
            "name": str(name),
            "description": device.identity.describe(),
            "needs": state.throttling and f"let it cool, or mend its power supply ({state.throttling})",
            "precisions": list(device.capabilities.precisions),
            "state": state.record(),
            "self_test": _self_test(device) if self_test else [],
        }


def targets(*names: TargetName, self_test: bool = False, ort_library: TargetName | None = None) -> list[dict[str, Any]]:
    """With no names, the shipped targets and what each still needs. A named one is connected to, and must answer."""
    if names or self_test:
        return [_checked(name, self_test, ort_library) for name in names or ["local"]]
    described = {name: read_target(name) for name in shipped_targets()}
    return [
        {"name": name, "description": own.description, "needs": _needs(name, own)} for name, own in described.items()
    ]
