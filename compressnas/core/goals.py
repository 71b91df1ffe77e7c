"""What the user asked for, read as people type it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compressnas.errors import InputError
from compressnas.graph.interface import Shapes
from compressnas.latency.timing import Comparison
from compressnas.quality.floor import DEFAULT_CONFIDENCE, Floor

DEFAULT_MIN_FIDELITY = 0.9

_MILLISECONDS = {"us": 1e-3, "µs": 1e-3, "μs": 1e-3, "ms": 1.0, "s": 1e3}
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Goal:
    """A budget, a speed-up, or neither: as fast as the quality floor allows."""

    budget_ms: float | None = None
    speedup: float | None = None

    @property
    def limits_latency(self) -> bool:
        return self.budget_ms is not None or self.speedup is not None

    @property
    def label(self) -> str:
        return f"{self.speedup:g}x" if self.speedup else f"{self.budget_ms:.4g}ms" if self.budget_ms else "fastest"

    def share(self, original_ms: float) -> float:
        """Of the original's time."""
        return self.budget_ms / original_ms if self.budget_ms else 1 / (self.speedup or 1)

    def load(self, timing: Comparison) -> float:
        """How much of what is allowed a model takes: at most 1 meets the goal."""
        return (
            timing.latency_ms.value / self.budget_ms if self.budget_ms else (self.speedup or 0) / timing.speedup.value
        )


def _quantity(text: object, option: str, example: str) -> tuple[float, str]:
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*([^\d\s]*)\s*", str(text).lower())
    if not match or not 0 < float(match[1]) < math.inf:
        raise InputError(f"Cannot read {option} '{text}'; give a positive number, as in {example}.")
    return float(match[1]), match[2]


def _several(value: object) -> list[object]:
    return list(value.split(",")) if isinstance(value, str) else list(value) if isinstance(value, Sequence) else [value]


def parse_budget(text: object) -> float:
    number, unit = _quantity(text, "--budget", "8ms")
    if unit in ("fps", "hz"):
        return 1000 / number
    if unit not in _MILLISECONDS:
        cause = f"the unknown unit '{unit}'" if unit else "no unit"
        raise InputError(f"--budget '{text}' has {cause}; add ms, us, s or fps, as in {number:g}ms.")
    return number * _MILLISECONDS[unit]


def parse_speedup(text: object) -> float:
    number, unit = _quantity(text, "--speedup", "2 or 1.5x")
    if unit not in ("", "x", "×"):
        raise InputError(f"--speedup '{text}' is not a factor; write it as in 2 or 1.5x, or use --budget for a time.")
    return number


def parse_seconds(text: object, option: str = "--time-limit") -> float:
    number, unit = _quantity(text, option, "90s or 10m")
    if unit not in _SECONDS:
        raise InputError(f"{option} '{text}' has the unknown unit '{unit}'; use s, m or h.")
    return number * _SECONDS[unit]


def parse_goals(budget: object, speedup: object, max_drop: float | None) -> list[Goal]:
    if budget is not None and speedup is not None:
        raise InputError("--budget and --speedup both set the latency goal; give one of them.")
    if budget is not None:
        return list(dict.fromkeys(Goal(budget_ms=parse_budget(text)) for text in _several(budget)))
    if speedup is not None:
        factors = [parse_speedup(text) for text in _several(speedup)]
        if len(factors) == 2 and factors[0] == 1:
            raise InputError(f"--speedup '{speedup}' lists a goal of 1; write a fraction with a point, as in 1.5.")
        return list(dict.fromkeys(Goal(speedup=factor) for factor in factors))
    if max_drop is None:
        raise InputError("There is no goal; give --budget 8ms, --speedup 2 or --max-drop 1.")
    return [Goal()]


def parse_floor(min_fidelity: float | None, max_drop: float | None, confidence: float = DEFAULT_CONFIDENCE) -> Floor:
    if not 0.5 <= confidence <= 0.999:
        raise InputError(f"--confidence is {confidence}; give a number from 0.5 to 0.999, as in 0.95.")
    if min_fidelity is not None and not 0 <= min_fidelity <= 1:
        raise InputError(f"--min-fidelity is {min_fidelity}; give a number from 0 to 1, as in 0.9.")
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise InputError(f"--max-drop is {max_drop}; give the points that may be lost, as in 1.")
    default = DEFAULT_MIN_FIDELITY if max_drop is None else 0.0
    return Floor(default if min_fidelity is None else min_fidelity, max_drop, confidence)


def parse_percentile(percentile: object) -> float | None:
    """None for the median."""
    if percentile is None:
        return None
    number, unit = _quantity(str(percentile).strip().lstrip("pP"), "--percentile", "99")
    if unit not in ("", "%", "th") or not 50 <= number <= 99.9:
        raise InputError(f"--percentile is {percentile}; give 50 to 99.9, as in 99.")
    return None if number == 50 else number


def check_seed(seed: int) -> int:
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed is {seed}; give 0 or more, below 2^32.")
    return seed


def parse_outputs(outputs: str | Sequence[str] | Mapping[str, str] | None) -> dict[str, str]:
    """'NAME=KIND', several of them with commas between, or just 'KIND' for the first output, whose name is empty."""
    if isinstance(outputs, Mapping):
        return {name: kind.strip().lower() for name, kind in outputs.items()}
    texts = [outputs] if isinstance(outputs, str) else outputs or ()
    pairs = (part.rpartition("=") for text in texts for part in text.split(",") if part.strip())
    return {name.strip(): kind.strip().lower() for name, _, kind in pairs}


def parse_shapes(shape: str | Sequence[str] | Sequence[int] | Shapes | None) -> Shapes:
    """'1x3x224x224' for the first input, or 'name=1x3x224x224' for any. The empty name is the first input."""
    if not shape:
        return {}
    if isinstance(shape, Mapping):
        return shape
    if not isinstance(shape[0], str):
        return {"": [int(size) for size in shape]}
    shapes = {}
    for text in [shape] if isinstance(shape, str) else map(str, shape):
        name, _, sizes = text.replace(":", "=").rpartition("=")
        parts = re.split(r"\s*[x×,]\s*", sizes.strip(" []()").lower())
        if not all(part.isdecimal() and int(part) for part in parts):
            raise InputError(f"Cannot read --shape '{text}'; write it as in 1x3x224x224 or input=1x3x224x224.")
        shapes[text[: len(name)].strip()] = [int(part) for part in parts]
    return shapes
