"""Peers that work on the ONNX file, from the same samples: ONNX Runtime's int8, and onnxsim's calibrated pruning."""

import itertools
from collections.abc import Callable
from pathlib import Path

import onnx
from judging import single_feeds, speedup
from onnxruntime import quantization


def onnx_runtime_int8(workload: Path, out: Path, seven_bits: bool) -> Path:
    """Dynamic for recurrent models and static, per channel, for the rest. Without VNNI, eight bits can overflow."""
    model = workload / "model.onnx"
    if any(node.op_type == "LSTM" for node in onnx.load(model).graph.node):
        quantization.quantize_dynamic(model, out, reduce_range=seven_bits)
        return out
    feeds = itertools.islice(single_feeds(workload / "samples.npz"), 64)

    class Reader(quantization.CalibrationDataReader):
        """A reader hands the quantiser one sample at a time."""

        def get_next(self) -> dict | None:
            return next(feeds, None)

    quantization.quant_pre_process(model, out, skip_symbolic_shape=True)
    uint8 = quantization.QuantType.QUInt8
    quantization.quantize_static(out, out, Reader(), per_channel=True, activation_type=uint8, reduce_range=seven_bits)
    return out


def tuned(make: Callable[[float], Path], workload: Path, wanted: float) -> float:
    """The least share of channels to remove for a measured speed-up. Narrower can be slower, so none is skipped."""
    feed = next(single_feeds(workload / "samples.npz"))
    shares = [step / 16 for step in range(4, 16)]
    return next(
        (share for share in shares if speedup(workload / "model.onnx", make(share), feed, 0.9) >= wanted), shares[-1]
    )


def onnxsim_pruned(workload: Path, out: Path, wanted: float) -> Path:
    import onnxsim

    feeds = list(itertools.islice(single_feeds(workload / "samples.npz"), 32))

    def make(share: float) -> Path:
        onnx.save(onnxsim.apply_structured_wanda_pruning(str(workload / "model.onnx"), feeds, sparsity=share), out)
        return out

    return make(tuned(make, workload, wanted))
