"""Settings of the machine that computes."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from compressnas.training import compute


@pytest.mark.parametrize(
    ("most", "expected"),
    [(64 << 20, {-3: 64 << 20, -1: 512 << 20}), (32 << 20, {-3: 32 << 20, -1: 512 << 20}), (512 << 10, {})],
)
def test_memory_is_reused_as_far_as_glibc_allows(monkeypatch, most, expected):
    accepted = {}

    def mallopt(option, size):
        if option == -3 and size > most:
            return 0
        accepted[option] = size
        return 1

    monkeypatch.setattr(compute, "platform", SimpleNamespace(libc_ver=lambda: ("glibc", "2.31")))
    monkeypatch.setattr(compute, "ctypes", SimpleNamespace(CDLL=lambda name: SimpleNamespace(mallopt=mallopt)))
    compute.reuse_freed_memory()
    assert accepted == expected


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bfloat16_only_where_the_cpu_says_it_has_it(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    with compute.mixed_precision(torch.device("cpu")):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == dtype


def test_tf32_is_off_inside_and_as_the_user_had_it_afterwards(request):
    def precisions():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    request.addfinalizer(partial(setattr, torch.backends.cuda.matmul, "fp32_precision", precisions()[0]))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with compute.without_tf32():
        assert "tf32" not in precisions()
    assert precisions() == ("tf32", "tf32")
