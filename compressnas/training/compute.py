"""Where the tool's own arithmetic runs. This has nothing to do with the target."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from compressnas.errors import InputError

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # Options of glibc's mallopt.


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


def mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    """bfloat16 where the hardware computes in it. It has float32's range, so no loss scaling is needed."""
    return torch.autocast(device.type, torch.bfloat16) if _computes_in_bfloat16(device) else nullcontext()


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
