"""The settings that turn pictures and sound into a model's input: from --preprocess, or from the model's metadata."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from compressnas.errors import InputError


@dataclass(frozen=True)
class Preprocess:
    """How a picture is fitted to the input and becomes `(pixel / scale - mean) / std`, or how sound is cut up."""

    size: tuple[int | None, int | None] = (None, None)  # Height and width; the model's where it fixes them.
    crop: float | None = None  # The share of the shorter side to keep; None keeps the whole picture.
    scale: float = 255.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    order: str = "rgb"
    interpolation: str = "bilinear"
    # Journals are named after the repr, so these are left out of it and count only where they are set.
    fit: str = field(default="stretch", repr=False)
    pad: int = field(default=114, repr=False)
    background: int | None = field(default=None, repr=False)  # The grey that shows through transparent pixels.
    rate: int | None = field(default=None, repr=False)
    frame: int | None = field(default=None, repr=False)
    hop: int | None = field(default=None, repr=False)

    def further_settings(self) -> list[tuple[str, Any]]:
        """Those that are set and that the repr leaves out."""
        hidden = [setting for setting in fields(self) if not setting.repr]
        return [(one.name, getattr(self, one.name)) for one in hidden if getattr(self, one.name) != one.default]


PRESETS = {
    "imagenet": Preprocess(crop=0.875, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "unit": Preprocess(),
    "symmetric": Preprocess(mean=(0.5,), std=(0.5,)),
    "raw": Preprocess(scale=1.0),
    "caffe": Preprocess(crop=0.875, scale=1.0, mean=(103.939, 116.779, 123.68), order="bgr"),
}
USAGE = f"a preset ({', '.join(PRESETS)}), settings such as 'size=224 mean=0.5,0.5,0.5 std=0.5 order=bgr', or both"
RATES = range(100, 400_000)
_WORDS = {
    "order": ("rgb", "bgr"),
    "interpolation": ("nearest", "bilinear", "bicubic"),
    "fit": ("stretch", "letterbox", "corner"),
}
_WHOLE_NUMBERS = {
    "pad": range(256),
    "background": range(256),
    "rate": RATES,
    "frame": range(1, 2**26),
    "hop": range(1, 2**26),
}


def _setting(name: str, text: str) -> Any:
    if name == "size":
        height, _, width = text.partition("x")
        size = tuple(None if side == "?" else int(side) for side in (height, width or height))
        if all(side is None or 0 < side <= 2**14 for side in size):
            return size
    if name in ("mean", "std"):
        numbers = tuple(map(float, text.split(",")))
        if len(numbers) in (1, 3) and (name == "mean" or all(numbers)):
            return numbers
    if name in ("crop", "scale") and 0 < float(text) <= (1 if name == "crop" else float("inf")):
        return float(text)
    if name in _WHOLE_NUMBERS and int(text) in _WHOLE_NUMBERS[name]:
        return int(text)
    if text in _WORDS.get(name, ()):
        return text
    raise ValueError(name)


def parse_preprocess(text: str) -> Preprocess:
    result = Preprocess()
    for word in re.split(r"[\s;]+|,(?=[a-z])", re.sub(r"\s*([=,])\s*", r"\1", text.strip().lower())):
        name, _, value = word.partition("=")
        try:
            result = PRESETS[name] if name in PRESETS else replace(result, **{name: _setting(name, value)})
        except ValueError:
            raise InputError(f"Cannot read '{word}' in --preprocess; give {USAGE}.") from None
        if name == "fit":  # The later of the two wins, so that a preset's crop can be replaced.
            result = replace(result, crop=None)
        elif name == "crop":
            result = replace(result, fit="stretch")
    return result


def _literal(metadata: Mapping[str, str], name: str) -> Any:
    """Ultralytics writes each entry as a Python literal. Another exporter may mean something else by the name."""
    try:
        return ast.literal_eval(metadata.get(name, "None"))
    except ValueError, SyntaxError, TypeError:
        return None


def class_numbers(metadata: Mapping[str, str]) -> dict[str, int]:
    """The number of each class that the model's metadata names."""
    names = _literal(metadata, "names")
    numbered = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
    return {str(name): int(number) for number, name in numbered if str(number).isdecimal()}


def exported_size(metadata: Mapping[str, str]) -> tuple[int | None, int | None]:
    """The height and width at which an Ultralytics model was exported."""
    match _literal(metadata, "imgsz"):
        case [int(height), int(width)]:
            return height, width
    return None, None


def stated_preprocess(metadata: Mapping[str, str]) -> Preprocess | None:
    """The settings that a model's metadata states, outright or by being an Ultralytics export."""
    if "preprocess" in metadata:
        return parse_preprocess(metadata["preprocess"])
    if not {"task", "imgsz", "stride", "names"} <= set(metadata):
        return None
    if metadata["task"] == "classify":
        return Preprocess(crop=1.0)
    is_rt_detr = re.search("rt-?detr", f"{metadata.get('head')} {metadata.get('description')}", re.IGNORECASE)
    return Preprocess(fit="stretch" if is_rt_detr else "letterbox")
