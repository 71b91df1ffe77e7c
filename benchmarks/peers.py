"""The peer that beats every pruner: ONNX Runtime's own quantisation of the same model, from the same samples."""

import itertools
from pathlib import Path

import onnx
from judging import single_feeds
from onnxruntime import quantization


def onnx_runtime_int8(workload: Path, out: Path) -> Path:
    """Dynamic for recurrent models and static, per channel, for the rest."""
    model = workload / "model.onnx"
    if any(node.op_type == "LSTM" for node in onnx.load(model).graph.node):
        quantization.quantize_dynamic(model, out)
        return out
    feeds = itertools.islice(single_feeds(workload / "samples.npz"), 64)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    quantization.quant_pre_process(model, out, skip_symbolic_shape=True)
    quantization.quantize_static(out, out, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8)
    return out
