"""Charts as image files. No text in them is parsed as mathematics."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

INK = "#1f2933"
ACCENT = "#0b6bcb"
FAINT = "#9aa5b1"
LIMIT = "#c62828"
_STYLE: dict[Any, Any] = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_STYLE |= {"font.size": 9, "svg.fonttype": "none", "legend.frameon": False, "axes.formatter.useoffset": False}


@contextmanager
def _chart(file: io.BytesIO, kind: str = "svg", size: tuple[float, float] = (4.6, 3), **labels: Any) -> Iterator[Any]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE):
        figure = Figure(size, layout="constrained")
        yield (axes := figure.subplots(subplot_kw=labels))
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
        figure.savefig(file, format=kind, dpi=130)


def staircase(times: Mapping[int, float], title: str, kind: str) -> bytes:
    with _chart(file := io.BytesIO(), kind, (7, 3.5), xlabel="channels", ylabel="ms, six convolutions") as axes:
        axes.set_title(title)
        axes.step(list(times), list(times.values()), ".-", where="mid", color=ACCENT)
        axes.set_ylim(bottom=0)
    return file.getvalue()


def points(
    cloud: Sequence[Sequence[float]],
    labels: tuple[str, str],
    line: Sequence[Sequence[float]] = (),
    chosen: Sequence[float] | None = None,
    budget: float | None = None,
    ceiling: float | None = None,
) -> bytes | None:
    """Pairs of (x, y): some as dots, some joined, and one marked as the result. None for fewer than two points.

    The y axis ends at `ceiling` at the highest.
    """
    if len({tuple(point) for point in (*cloud, *line, chosen) if point}) < 2:
        return None
    with _chart(file := io.BytesIO(), xlabel=labels[0], ylabel=labels[1]) as axes:
        many = len(cloud) > 300
        if cloud:
            axes.plot(*zip(*cloud, strict=True), "o", ms=2 if many else 4, color=FAINT, rasterized=many, clip_on=False)
        if line:
            axes.plot(*zip(*line, strict=True), ".-", color=INK, lw=1, clip_on=False)
        if chosen:
            axes.plot(*chosen, "*", ms=13, color=ACCENT, label="result", clip_on=False)
        if budget:
            axes.axvline(budget, color=LIMIT, ls="--", lw=1, label="budget")
        if ceiling is not None:
            axes.set_ylim(top=min(axes.get_ylim()[1], ceiling))
    return file.getvalue()


def graph(edges: Sequence[Sequence[Any]]) -> bytes:
    """Edges (from, to, label) between nodes in order. Longer edges arc higher."""
    names = list(dict.fromkeys([edges[0][0], *(name for edge in edges for name in edge[:2])]))
    ends = [edge[1] for edge in edges]
    names.sort(key=lambda name: ends.index(name) if name in ends else -1)
    rows = len(names)
    with _chart(file := io.BytesIO(), size=(8, 0.4 + 0.5 * rows), xlim=(-1, 1), ylim=(rows - 0.5, -0.5)) as axes:
        axes.set_axis_off()
        for place, name in enumerate(names):
            axes.text(
                0, place, name, ha="center", va="center", bbox={"boxstyle": "round", "fc": "#e3effc", "ec": ACCENT}
            )
        for source, end, label in edges:
            first = names.index(source)
            last = names.index(end)
            reach = 0.8 * (-1) ** first * (last - first - 1) ** 0.7 / max(rows - 2, 2) ** 0.7
            axes.plot([0, reach, 0], [first, (first + last) / 2, last], color=FAINT, lw=1)
            axes.text(reach, (first + last) / 2, label, ha="center", va="center", size=8, backgroundcolor="white")
    return file.getvalue()
