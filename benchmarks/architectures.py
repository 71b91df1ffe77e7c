"""Does each model shrink by 1.3, keep its interface, and how long does that take?

python benchmarks/architectures.py --out results/ models/*.onnx     (each with an .npz of the same name beside it)
"""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import typer
from judging import run_command, session, single_feeds, speedup


def _interface(path: Path) -> list[object]:
    graph = onnx.load(path, load_external_data=False).graph
    stored = {tensor.name for tensor in graph.initializer}
    return [(value.name, value.type) for value in (*graph.input, *graph.output) if value.name not in stored]


def main(models: list[Path], out: Annotated[Path, typer.Option()], time_limit: str = "10m") -> None:
    out.mkdir(parents=True, exist_ok=True)
    for model in models:
        samples = model.with_suffix(".npz")
        result = out / model.stem / "model.onnx"
        options = ["--levers", "width,depth", "--speedup", 1.3, "--min-fidelity", 0, "--time-limit", time_limit]
        with tempfile.TemporaryDirectory() as cache:
            arguments = ["compress", model, "--data", samples, "--out", result.parent, *options]
            row = run_command(arguments, Path(cache), out / f"{model.stem}.log")
        if row["exit"] == 0:
            feed = next(single_feeds(samples))
            for state in (spec for spec in session(model).get_inputs() if spec.name not in feed):
                feed[state.name] = np.zeros([size if isinstance(size, int) else 1 for size in state.shape], np.float32)
            row["speedup"] = round(speedup(model, result, feed, seconds=1), 2)
            row["same_interface"] = _interface(model) == _interface(result)
        print(model.stem, row, flush=True)


if __name__ == "__main__":
    typer.run(main)
