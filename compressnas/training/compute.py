"""Where the tool's own arithmetic runs. This has nothing to do with the target."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from compressnas.errors import InputError

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # Options of glibc's mallopt.
_CONVOLUTIONS = {F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d}


def compute_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (index or "0").isdecimal()):
        raise InputError(f"--device is '{name}'; give auto, cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device is '{name}', but PyTorch sees no such GPU; use --device cpu.")
    return torch.device(name)


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 keeps ten bits, too few for normal equations or to tell whether a batch gives what single runs give."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "ieee"
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield
    finally:
        matmul.fp32_precision = before


def _computes_in_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class _NarrowMapsInFloat(TorchFunctionMode):
    """In bfloat16, oneDNN gives a convolution's weights a wrong gradient, even NaN, if its stride exceeds its width."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: tuple = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        keywords = keywords or {}
        if function in _CONVOLUTIONS and arguments:
            stride = arguments[3] if len(arguments) > 3 else keywords.get("stride", 1)
            if arguments[0].shape[-1] < np.ravel(stride)[-1]:
                with torch.autocast("cpu", enabled=False):
                    return function(*(x.float() if torch.is_tensor(x) else x for x in arguments), **keywords)
        return function(*arguments, **keywords)


@contextmanager
def mixed_precision(device: torch.device) -> Iterator[None]:
    """bfloat16 where the hardware computes in it. It has float32's range, so no loss scaling is needed."""
    with ExitStack() as stack:
        if _computes_in_bfloat16(device):
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
            if device.type == "cpu":
                stack.enter_context(_NarrowMapsInFloat())
        yield


def snapshot(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}


def reuse_freed_memory() -> None:
    """glibc returns every large block to the kernel, and faulting it in again costs more than many layers do."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # Before 2.35 it refuses more than 32 MiB. The trim threshold alone would freeze this one at its lowest.
        if any(libc.mallopt(_MMAP_THRESHOLD, size) for size in (64 << 20, 32 << 20)):
            libc.mallopt(_TRIM_THRESHOLD, 512 << 20)


def release_freed_memory() -> None:
    """Between two stages, since the blocks of one seldom suit the other."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
