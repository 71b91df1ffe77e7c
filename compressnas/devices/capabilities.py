"""What a runtime can do on a device, as data that a latency table can carry."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

_GPU_PROVIDERS = ("CUDA", "Tensorrt", "Dml", "ROCM")
_ARM_MACHINES = ("arm64", "aarch64")


class Capabilities(BaseModel):
    """The facts about a target that decide which models are made for it."""

    model_config = ConfigDict(frozen=True)

    precisions: tuple[str, ...]  # Below float32, those for which the runtime has kernels here.
    int8_form: Literal["asymmetric", "symmetric"] = "asymmetric"
    saturates: bool | None = None  # Whether full-range int8 weights overflow its sums. None if that is not known.
    slow_builds: bool = False  # Each new model may take minutes before it runs.


def tensorrt_capabilities(precisions: tuple[str, ...]) -> Capabilities:
    return Capabilities(precisions=precisions, int8_form="symmetric", saturates=False, slow_builds=True)


def usual_precisions(provider: str, machine: str) -> tuple[str, ...]:
    """Those of ONNX Runtime with this provider on this kind of processor."""
    if provider.startswith(_GPU_PROVIDERS):
        return ("fp16",)
    return ("int8", "fp16") if machine.lower() in _ARM_MACHINES else ("int8",)


def implied_capabilities(device: str, runtime: str) -> Capabilities:
    """What the names in an identity say, for a table that holds no capabilities."""
    if runtime.startswith("tensorrt"):
        return tensorrt_capabilities(("fp16", "int8"))
    machine = next((name for name in _ARM_MACHINES if f"({name}," in device.lower()), "")
    precisions = usual_precisions(runtime.rpartition(" ")[2], machine)
    return Capabilities(precisions=precisions, saturates=False if machine else None)
