"""A user's model and samples, loaded, checked against each other and canonicalised."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from compressnas.core.goals import parse_outputs
from compressnas.core.sizes import resized_feeds
from compressnas.errors import InputError, first_line, is_out_of_memory
from compressnas.files import content_key
from compressnas.graph.canonical import canonicalise
from compressnas.graph.flow.guard import guard_of
from compressnas.graph.interface import Interface, Shapes, interface
from compressnas.graph.limits import check_limits
from compressnas.graph.nodes import weight
from compressnas.graph.runtime import RUNTIME_ERRORS, Feed, Trace, open_session, trace
from compressnas.graph.storage import from_bytes, read_model
from compressnas.graph.structure import post_processing
from compressnas.latency.layers import Layer, layers_of

if TYPE_CHECKING:
    from compressnas.channels.coupling import Coupling
    from compressnas.quality.kinds.base import OutputKind
    from compressnas.quality.reference import Reference
    from compressnas.samples.dataset import Samples

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".pickle", ".safetensors", ".tar")
_QUANTISED = re.compile(r"Quantize|QLinear|Integer$|QGemm|NBits")


@dataclass
class LoadedModel:
    """A user's model with its samples, and what is worked out from the two once and for all."""

    name: str
    content: bytes  # The original, exactly as it is deployed.
    original: ir.Model
    interface: Interface
    feed: Feed  # What is timed.
    samples: Samples | None
    stated_kinds: Mapping[str, str] = field(default_factory=dict)
    as_deployed: bool = False  # Its layers are then listed as the file runs them, for a prediction.

    @cached_property
    def key(self) -> str:
        return content_key(self.content, {name: array.shape for name, array in self.feed.items()})

    @cached_property
    def model(self) -> ir.Model:
        return canonicalise(self.original, self.feed, self._sample_feeds, self.interface.states, self.as_deployed)

    def _sample_feeds(self) -> Iterator[Feed]:
        if self.samples is not None:
            yield from (batch.feed for batch in self.samples.deployed(range(len(self.samples))))

    @cached_property
    def seen(self) -> Trace:
        return trace(self.model, self.feed)

    @cached_property
    def layers(self) -> list[Layer]:
        return layers_of(self.model, self.seen)

    @cached_property
    def coupling(self) -> Coupling:
        from compressnas.channels.coupling import couple  # It brings SciPy, which timing a model need not wait for.

        return couple(self.model, self.seen, self.interface.states)

    @cached_property
    def _session(self) -> Any:
        return open_session(self.content)

    def run(self, feed: Feed) -> list[Any]:
        """The original's outputs on this machine."""
        return self._session.run(None, feed)

    @cached_property
    def reference(self) -> Reference:
        from compressnas.quality.reference import Reference  # It brings SciPy too.

        return Reference(self.model, self.run, self.interface, self.samples)

    @cached_property
    def kinds(self) -> dict[str, OutputKind]:
        """What each output means: as stated by the user, else by the model's metadata, else as detected."""
        return self.reference.kinds(self.feed, self.stated_kinds)

    @property
    def detects(self) -> bool:
        return any(kind.name == "boxes" for kind in self.kinds.values())

    @cached_property
    def resized_feeds(self) -> list[Feed]:
        """Those that the guard turns away are left out: the canonical graph need not run on them."""
        feeds = resized_feeds(self.original, self.interface, self.feed, self.run)
        return [feed for feed in feeds if (guard := guard_of(self.model)) is None or guard.admits(feed)]

    @cached_property
    def selections(self) -> set[str]:
        """The outputs that follow a discrete decision, whose shapes may depend on the data."""
        after = post_processing(self.model)
        return {value.name for value in self.model.graph.outputs if value.producer() in after}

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


def _stated_kinds(model: ir.Model, outputs: Any) -> dict[str, str]:
    """The model's metadata may hold an entry `outputs` with the option's syntax."""
    names = [value.name for value in model.graph.outputs]
    stored = parse_outputs(model.metadata_props.get("outputs"))
    stated = {name: kind for name, kind in stored.items() if name in names} | parse_outputs(outputs)
    return {name or names[0]: kind for name, kind in stated.items()}


def _with_stated_states(face: Interface, model: ir.Model, stated: Mapping[str, str]) -> Interface:
    """An output that is said to be a state goes back into the last free input of its shape."""
    states = {state: name for state, name in face.states.items() if stated.get(name, "state") == "state"}
    for value in reversed(model.graph.outputs):
        if stated.get(value.name) == "state" and value.name not in states.values():
            sizes = [size if isinstance(size, int) else None for size in value.shape or ()]
            free = [
                spec.name
                for spec in face.inputs[1:]
                if spec.name not in states and len(spec.dims) == len(sizes)
                if all(not (ours and theirs) or ours == theirs for ours, theirs in zip(spec.dims, sizes, strict=True))
            ]
            if not free:
                raise InputError(f"No input has the shape of '{value.name}', so it is no state; correct --outputs.")
            states[free[-1]] = value.name
    return replace(face, states=states)


def load_model(
    model: Any,
    data: Any = None,
    shapes: Shapes | None = None,
    preprocess: str | None = None,
    seed: int = 0,
    batch: int | None = None,
    outputs: Any = None,
    tokenizer: str | os.PathLike[str] | None = None,
    labels: Any = None,
) -> LoadedModel:
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else type(model).__name__
    content = _onnx_content(model)
    source = None
    settings = None
    if content is None or data is not None or preprocess:  # Timing a file need not wait for the readers of samples.
        from compressnas.samples.catalogue import open_arrays, open_source
        from compressnas.samples.dataset import Samples
        from compressnas.samples.given_labels import with_labels
        from compressnas.samples.preprocess import parse_preprocess

        settings = parse_preprocess(preprocess) if preprocess else None
    if content is None:
        from compressnas.core import torch_export

        opened = torch_export.open_torch(Path(name).expanduser() if name.lower().endswith(".pt2") else model)
        settings = settings or opened.preprocess
        source = None if data is None else open_arrays(data, torch_export.input_count(opened), tokenizer)
        first = [] if source is None else [source[index] for index in range(min(len(source), 64))]
        content = torch_export.export(opened, first, shapes or {}, settings)
    try:
        original = from_bytes(content)
        check_limits(original, name)
        session = open_session(content, optimise=False)
    except InputError:
        raise
    except (*RUNTIME_ERRORS, ir.serde.SerdeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"ONNX Runtime cannot load {name} ({first_line(error)}); export it again.") from error
    stated = _stated_kinds(original, outputs)
    face = _with_stated_states(interface(original), original, stated)
    samples = None
    if data is not None:
        source = source or open_source(data, face, settings, original.metadata_props, tokenizer, shapes, labels)
        samples = Samples(with_labels(source, labels, original.metadata_props), face, seed)
    feed = face.example(shapes or {}, None if samples is None else samples.typical(), batch)
    try:
        session.run(None, feed)
        for extreme in samples.deployed(samples.extremes) if samples else ():
            session.run(None, extreme.feed)
    except RUNTIME_ERRORS as error:
        if is_out_of_memory(error):
            raise
        fix = "check the samples' sizes and values" if samples else "give --shape, or samples with --data"
        sizes = {name: list(array.shape) for name, array in feed.items()}
        raise InputError(f"{name} does not run on inputs like {sizes} ({first_line(error)}); {fix}.") from error
    return LoadedModel(name, content, original, face, feed, samples, stated)
