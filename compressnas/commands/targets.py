"""List the targets, and check that one answers and works."""

import shutil
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from compressnas.devices.catalogue import missing_here
from compressnas.devices.targets import Target, TargetName, read_target, shipped_targets
from compressnas.errors import TargetError

if TYPE_CHECKING:
    from compressnas.devices.base import Device, Job

WIDTH = 32  # Of the self-test's network.


def _needs(name: str, target: Target) -> str | None:
    """What is missing, as far as can be seen without connecting."""
    if target.transport == "ssh":
        return f"give its address, as ssh://USER@HOST/{name}" if shutil.which("ssh") else "install OpenSSH's client"
    if target.transport == "adb" and not (shutil.which("adb") and find_spec("ziglang")):
        return "install the `android` extra" if shutil.which("adb") else "install Android's platform tools"
    if target.transport == "adb":
        return f"connect a phone, and check it with `compressnas targets {name}`"
    return missing_here(target.runtime)


def _test_network() -> Job:
    """Convolutions with ReLU6 and a padding value, both of which an old TensorRT misreads in fp16."""
    import onnx

    from compressnas.graph.builder import Builder, filler
    from compressnas.latency.profiling import tag

    add = Builder(prefix=tag("", 0))
    x = add.input(4 * filler(1, WIDTH, 20, 20, fan=1))
    for _ in range(2):
        x = add("Clip", add("Conv", x, filler(WIDTH, WIDTH, 3, 3), pads=[1] * 4), 0.0, 6.0)
        x = add("Conv", add("Pad", x, [0, 0, 1, 1] * 2, 3.0), filler(WIDTH, 1, 3, 3), group=WIDTH)
        x = add("Conv", x, filler(WIDTH, WIDTH, 1, 1))
    return onnx.shape_inference.infer_shapes(add.model(x)).SerializeToString(), add.feed


def _self_test(device: Device) -> list[dict[str, Any]]:
    """A small network in each precision: its outputs, its time, and that its profile can be traced to its layers."""
    from compressnas.core.measuring import run_here
    from compressnas.devices.base import TOLERANCES, relative_error
    from compressnas.execution.network import Network
    from compressnas.graph.storage import from_bytes
    from compressnas.latency import profiling, timing
    from compressnas.precision.calibration import calibrate
    from compressnas.precision.lower import lowered

    original, feed = _test_network()
    model = from_bytes(original)
    expected = run_here(original)(feed)
    calibration = calibrate(Network(model), [feed])
    capabilities = device.capabilities
    saturating = capabilities.saturates is not False
    rows = []
    for precision in ("fp32", *capabilities.precisions):
        content = lowered(model, precision, set(), calibration, saturating, capabilities.int8_form == "symmetric")
        error = relative_error(device.load(content, feed)(feed), expected)
        if error > TOLERANCES[precision]:
            raise TargetError(f"The target's {precision} outputs are {error:.0%} off; leave it out of `precisions`.")
        ms = timing.measure(device, content, feed, 0.3, loads=1).value
        rows.append({"precision": precision, "latency_ms": ms, "error": error})
    kernels, _ = device.profile((original, feed), (original, feed))
    if not any(kernel.region or profiling.tag("", 0) in kernel.name for kernel in kernels):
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
        {"name": name, "description": target.description, "needs": _needs(name, target)}
        for name, target in described.items()
    ]
