"""What a sample format is told about the model whose input it makes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType

from compressnas.errors import InputError
from compressnas.graph.interface import Input, Interface, Shapes
from compressnas.samples.preprocess import Preprocess


@dataclass(frozen=True)
class Reading:
    """The model's inputs and metadata, and the user's options, by which files become samples."""

    interface: Interface
    preprocess: Preprocess | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    tokenizer: Path | None = None
    shapes: Shapes = field(default_factory=dict)

    @property
    def inputs(self) -> list[Input]:
        """Those that the samples must fill."""
        return [spec for spec in self.interface.inputs if spec.name not in self.interface.states]

    def sample_dims(self, spec: Input) -> list[int | None]:
        """An input's sizes without the batch. --shape fixes those that the model leaves open."""
        asked = self.shapes.get(spec.name) or (self.shapes.get("") if spec == self.interface.inputs[0] else None)
        dims = spec.dims if asked is None or len(asked) != len(spec.dims) else asked
        return [spec.dims[axis] or size for axis, size in enumerate(dims) if axis != spec.batch_axis]


def extra_package(name: str, extra: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(f"These samples need {name}; install it with: pip install 'compressnas[{extra}]'") from error
