"""From an ONNX file to ncnn's two, by the pnnx program."""

import io
import json
import re
import subprocess
import tempfile
import zipfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from compressnas.devices.base import precision_of
from compressnas.errors import ModelRefused, TargetError
from compressnas.graph import nodes
from compressnas.graph.nodes import attribute, constant, operand
from compressnas.graph.runtime import Feed, Trace, trace
from compressnas.graph.storage import from_bytes, to_bytes

_BATCH_AXES = re.compile(r"\b((?:in|out)\d+)\.numpy\(\)?,? ?batch_index=(\d+)")


@dataclass(frozen=True)
class Converted:
    """A model as ncnn loads it."""

    files: dict[str, bytes]
    interface: dict[str, dict[str, tuple[str, int]]]  # For each of the inputs and outputs, its blob and batch axis.

    def zipped(self) -> bytes:
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for name, member in (self.files | {"interface.json": json.dumps(self.interface).encode()}).items():
                archive.writestr(zipfile.ZipInfo(name), member)
        return content.getvalue()


def find_pnnx() -> Path:
    """The program inside its package, which would import torch."""
    spec = find_spec("pnnx")
    if spec is None or spec.origin is None:
        raise TargetError("Models for ncnn are converted here by pnnx; install compressnas with its `ncnn` extra.")
    return Path(spec.origin).with_name("pnnx")


def _subsample_by_pooling(node: ir.Node, seen: Trace) -> None:
    """ncnn has no slices with steps. Over whole image axes, a pooling of one pixel is the same."""
    shape = seen.shape(node.inputs[0])
    strides = [1] * len(shape)
    for axis, part in seen.slices(node):
        if part.start or part.stop < shape[axis] or part.step < 1:
            return
        strides[axis] = part.step
    if len(shape) == 4 and strides[:2] == [1, 1] and max(strides) > 1:
        nodes.become(node, "MaxPool", node.inputs[:1], kernel_shape=[1, 1], strides=strides[2:], pads=[0] * 4)


def _state_sizes(split: ir.Node, seen: Trace) -> None:
    sizes = [seen.shape(part)[attribute(split, "axis", 0)] for part in split.outputs]
    split.attributes.pop("num_outputs", None)
    if nodes.opset(split.graph) < 13:
        nodes.set_attribute(split, "split", sizes)
    else:
        nodes.set_operand(split, 1, sizes)


def _in_known_forms(model: ir.Model, feed: Feed) -> bytes:
    """pnnx knows an operator only as PyTorch exports it, and misreads a Gemm without a bias."""
    ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0), passes.NameFixPass()
    )(model)
    seen = trace(model, feed)
    for node in list(model.graph):
        if node.op_type == "Pad":
            nodes.set_attribute(node, "mode", attribute(node, "mode", "constant"))
        elif node.op_type == "Gemm" and operand(node, 2) is None:
            nodes.set_operand(node, 2, np.zeros(seen.shape(node.outputs[0])[1], np.float32))
        elif node.op_type == "Split" and operand(node, 1) is None:
            _state_sizes(node, seen)
        elif node.op_type == "Slice" and all(constant(value) is not None for value in node.inputs[1:]):
            _subsample_by_pooling(node, seen)
    return to_bytes(model)


def _shapes(feed: Feed) -> str:
    return ",".join(
        f"[{','.join(map(str, array.shape))}]{array.dtype.kind}{8 * array.itemsize}" for array in feed.values()
    )


def _unconverted(param: str, log: str) -> str | None:
    """An operator that pnnx left as it was, or whose settings it dropped. ncnn may crash on the latter."""
    kinds = [line.split()[0] for line in param.splitlines()[2:]]
    found = re.findall(r"^todo (\S+)", log, re.MULTILINE) + re.findall(r"^ignore (\S+)", log, re.MULTILINE)
    found += [kind for kind in kinds if not kind.isalnum()]
    return next(iter(sorted(found, key=lambda kind: kind.startswith("pnnx."))), None)


def convert(content: bytes, feed: Feed, resized: Feed | None, seconds: float) -> Converted:
    """The axes on which `resized` differs from `feed` stay dynamic."""
    model = from_bytes(content)
    if (precision := precision_of(model)) != "fp32":
        raise ModelRefused(f"pnnx cannot convert an {precision} model for ncnn; give it in float32.")
    names = [value.name for value in model.graph.inputs if value.name in feed]
    command = [str(find_pnnx()), "m.onnx", "fp16=0", f"inputshape={_shapes({name: feed[name] for name in names})}"]
    if resized:
        command.append(f"inputshape2={_shapes({name: resized[name] for name in names})}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "m.onnx").write_bytes(_in_known_forms(model, feed))
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=seconds)
        except subprocess.TimeoutExpired as error:
            raise TargetError(f"pnnx did not finish in {seconds:.0f} s; raise the target's build_timeout_s.") from error
        written = (folder / "m.ncnn.param").read_text() if done.returncode == 0 else ""
        if operator := _unconverted(written, done.stderr):
            remedy = "with fixed sizes or without it" if resized else "without it"
            raise ModelRefused(
                f"pnnx cannot convert the operator {operator} for ncnn; "
                f"export the model {remedy}, or use another runtime."
            )
        if done.returncode:
            cause = re.sub(r"\x1b\[[\d;]*m", "", done.stderr).strip().rpartition("\n")[2][:300]
            raise ModelRefused(f"pnnx failed on the model ({cause}); use another runtime.")
        files = {"model.param": written.encode(), "model.bin": (folder / "m.ncnn.bin").read_bytes()}
        # Only the example program that it writes says which axis it took for each blob's batch.
        axes = {blob: int(axis) for blob, axis in _BATCH_AXES.findall((folder / "m_ncnn.py").read_text())}
    ends = {"in": names, "out": [value.name for value in model.graph.outputs]}
    interface = {
        f"{side}puts": {name: (f"{side}{index}", axes[f"{side}{index}"]) for index, name in enumerate(ends[side])}
        for side in ends
    }
    return Converted(files, interface)
