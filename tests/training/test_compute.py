"""Settings of the machine that computes."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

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


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d])
@pytest.mark.parametrize(("width", "stride"), [(1, 2), (2, 3), (3, 4), (2, 2), (1, 1)])
def test_a_map_narrower_than_its_stride_stays_in_float_and_gets_the_right_gradient(monkeypatch, kind, width, stride):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    torch.manual_seed(0)
    layer = kind(24, 24, 5, stride, padding=2)
    x = torch.randn(4, 24, *[6] * (layer.weight.ndim - 3), width)
    (exact,) = torch.autograd.grad(layer(x).square().sum(), layer.weight)
    with compute.mixed_precision(torch.device("cpu")):
        y = layer(x.bfloat16())
    (found,) = torch.autograd.grad(y.float().square().sum(), layer.weight)
    assert y.dtype == (torch.float32 if width < stride else torch.bfloat16)
    assert (found - exact).norm() < 0.02 * exact.norm()


def test_tf32_is_off_inside_and_as_the_user_had_it_afterwards(request):
    def precisions():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    request.addfinalizer(partial(setattr, torch.backends.cuda.matmul, "fp32_precision", precisions()[0]))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with compute.without_tf32():
        assert "tf32" not in precisions()
    assert precisions() == ("tf32", "tf32")
