"""A user's model and samples, loaded, checked against each other and canonicalised."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from compressnas.errors import InputError, first_line
from compressnas.files import content_key
from compressnas.graph.canonical import canonicalise
from compressnas.graph.interface import Interface, Shapes, interface
from compressnas.graph.nodes import weight
from compressnas.graph.runtime import RUNTIME_ERRORS, Feed, Trace, open_session, trace
from compressnas.graph.storage import check_limits, from_bytes, read_model
from compressnas.latency.layers import Layer, layers_of
from compressnas.samples.dataset import Samples, open_arrays, open_source
from compressnas.samples.images import parse_preprocess

if TYPE_CHECKING:
    from compressnas.channels.coupling import Coupling

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".pickle", ".safetensors", ".tar")
_QUANTISED = re.compile(r"Quantize|QLinear|Integer$|QGemm|NBits")


@dataclass
class LoadedModel:
    name: str
    content: bytes  # The original, exactly as it is deployed.
    original: ir.Model
    interface: Interface
    feed: Feed  # What is timed.
    samples: Samples | None

    @cached_property
    def key(self) -> str:
        return content_key(self.content, {name: array.shape for name, array in self.feed.items()})

    @cached_property
    def model(self) -> ir.Model:
        return canonicalise(self.original, self.feed)

    @cached_property
    def seen(self) -> Trace:
        return trace(self.model, self.feed)

    @cached_property
    def layers(self) -> list[Layer]:
        return layers_of(self.model, self.seen)

    @cached_property
    def coupling(self) -> "Coupling":
        from compressnas.channels.coupling import couple  # It brings SciPy, which timing a model need not wait for.

        return couple(self.model, self.seen, self.interface.states)

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: list(array.shape) for name, array in self.feed.items()}

    @property
    def shape_ranges(self) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
        return self.samples.shape_ranges if self.samples else {}

    @property
    def weight_types(self) -> set[str]:
        weights = filter(None, map(weight, self.model.graph))
        return {value.dtype.name for value in weights}

    @property
    def quantised(self) -> bool:
        return any(_QUANTISED.search(node.op_type) for node in self.original.graph.all_nodes())

    def check_shrinkable(self) -> None:
        if self.quantised:
            raise InputError(
                f"{self.name} is already quantised; pass the float model, and int8 will be chosen where it gains."
            )
        if other := self.weight_types - {"FLOAT", "FLOAT16"}:
            raise InputError(f"{self.name} has {other.pop().lower()} weights; export it in float32 or float16.")


def _onnx_content(model: Any) -> bytes | None:
    """None for the forms that PyTorch must open."""
    if isinstance(model, onnx.ModelProto):
        return model.SerializeToString()
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model).expanduser()
    if not path.exists() and re.fullmatch(r"[\w.]{2,}:[^\\]+", str(model)):
        return None
    if path.suffix.lower() in _CHECKPOINTS and path.is_file():
        raise InputError(
            f"{path} is a checkpoint, which has weights but no architecture and is never unpickled here; pass an .onnx "
            "or .pt2 export, or package.module:factory for a function that builds the model and loads it."
        )
    return None if path.suffix.lower() == ".pt2" and path.is_file() else read_model(path)


def load_model(
    model: Any,
    data: Any = None,
    shapes: Shapes | None = None,
    preprocess: str | None = None,
    seed: int = 0,
    batch: int | None = None,
) -> LoadedModel:
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else type(model).__name__
    settings = parse_preprocess(preprocess) if preprocess else None
    content, source = _onnx_content(model), None
    if content is None:
        from compressnas.core import torch_export

        opened = torch_export.open_torch(Path(name).expanduser() if name.lower().endswith(".pt2") else model)
        settings = settings or opened.preprocess
        source = None if data is None else open_arrays(data, torch_export.input_count(opened))
        first = [] if source is None else [source[index] for index in range(min(len(source), 64))]
        content = torch_export.export(opened, first, shapes or {}, settings)
    try:
        original = from_bytes(content)
        check_limits(original, name)
        session = open_session(content, optimise=False)
    except InputError:
        raise
    except (*RUNTIME_ERRORS, ir.serde.SerdeError, TypeError) as error:
        raise InputError(f"ONNX Runtime cannot load {name} ({first_line(error)}); export it again.") from error
    face = interface(original)
    if settings is None and "preprocess" in original.metadata_props:
        settings = parse_preprocess(original.metadata_props["preprocess"])
    vocabulary = original.metadata_props.get("vocabulary")
    samples = None if data is None else Samples(source or open_source(data, face, settings, vocabulary), face, seed)
    feed = face.example(shapes or {}, None if samples is None else samples.typical(), batch)
    try:
        session.run(None, feed)
        for extreme in samples.deployed(samples.extremes) if samples else ():
            session.run(None, extreme.feed)
    except RUNTIME_ERRORS as error:
        fix = "check the samples' sizes and values" if samples else "give --shape, or samples with --data"
        sizes = {name: list(array.shape) for name, array in feed.items()}
        raise InputError(f"{name} does not run on inputs like {sizes} ({first_line(error)}); {fix}.") from error
    return LoadedModel(name, content, original, face, feed, samples)
