"""The command line. It parses arguments, calls the Python function of the same name, and prints."""

import json
import os
import sys
import time
from typing import Annotated, Any

import typer
from typer import Argument, Option

import compressnas
from compressnas.errors import CompressnasError

GOAL_MISSED = 3

app = typer.Typer(help=compressnas.__doc__, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_MODEL_HELP = "An .onnx or .pt2 file, timm:NAME, torchvision:NAME or package.module:factory."
_DATA_HELP = "Samples: an .npz keyed by input name, an .npy, or a folder of images or of arrays."
Model = Annotated[str, Argument(help=_MODEL_HELP)]
Models = Annotated[list[str], Argument(help=_MODEL_HELP)]
Data = Annotated[str | None, Option(help=f"{_DATA_HELP} They give the shape to time.")]
Target = Annotated[str, Option(help="A name from targets/, or a .toml file.")]
Threads = Annotated[int | None, Option(help="Threads of the deployed runtime.  [default: the target's, 1]")]
Levers = Annotated[str, Option(help="Some of width,depth,rank,resolution,precision.")]
Shape = Annotated[list[str] | None, Option(help="The shape to time, as 1x3x224x224 or NAME=1x3x224x224. Repeatable.")]
Preprocess = Annotated[
    str | None, Option(help="For images: imagenet, unit, symmetric, raw, caffe, or 'size=224 mean=.5 std=.5'.")
]
TimeLimit = Annotated[str, Option(help="For the whole command, as 90s or 10m.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


@app.command()
def compress(
    model: Model,
    data: Annotated[str, Option(help=_DATA_HELP)],
    out: Annotated[str, Option(help="The folder for model.onnx and report.json.")],
    budget: Annotated[str | None, Option(help="A latency goal, as 8ms or 120fps. Several: 8ms,4ms.")] = None,
    speedup: Annotated[str | None, Option(help="A latency goal, as a factor. Several: 2,3,4.")] = None,
    max_drop: Annotated[float | None, Option(help="A quality goal: the points that may be lost.")] = None,
    target: Annotated[str | None, Option(help="A name from targets/, or a .toml file.  [default: local]")] = None,
    table: Annotated[str | None, Option(help="Use this latency table.")] = None,
    threads: Threads = None,
    levers: Levers = "all",
    strategy: Annotated[str, Option(help="How plans are searched.")] = "greedy",
    time_limit: TimeLimit = "10m",
    min_fidelity: Annotated[
        float | None, Option(help="The quality floor.  [default: 0.9, or 0 with --max-drop]")
    ] = None,
    seed: int = 0,
    shape: Shape = None,
    preprocess: Preprocess = None,
    device: Annotated[str, Option(help="Where recovery runs: auto, cpu or cuda.")] = "auto",
) -> None:
    """Shrink a model to a latency or quality goal, and verify it on the target."""
    started = time.monotonic()  # Before the first use of the function, which imports torch.
    found = compressnas.compress(**locals(), progress=True)
    results = found if isinstance(found, list) else [found]
    for result in results:
        missed = result.status == "missed"
        notes = [result.report["message"], *result.report["interface_changes"]]
        typer.echo(" ".join(notes), err=missed)
        typer.echo(
            f"Wrote {result.path or result.folder / 'closest.onnx'} ({result.status}) and report.json.", err=missed
        )
    if any(result.status == "missed" for result in results):
        raise typer.Exit(GOAL_MISSED)


@app.command()
def profile(
    models: Models,
    target: Target = "local",
    out: Annotated[str | None, Option(help="The table to write or extend.  [default: the target's cached one]")] = None,
    threads: Threads = None,
    levers: Levers = "all",
    data: Data = None,
    shape: Shape = None,
    preprocess: Preprocess = None,
    time_limit: TimeLimit = "10m",
) -> None:
    """Measure a latency table that covers the models' plans."""
    options = dict(locals())
    typer.echo(f"Wrote {compressnas.profile(*options.pop('models'), **options, progress=True)}.")


def _print_times(rows: list[dict[str, Any]], as_json: bool, how: str) -> None:
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
        return
    for row in rows:
        interval = " ({:.4g} to {:.4g})".format(*row["interval_ms"]) if "interval_ms" in row else ""
        typer.echo(f"{row['model']}: {row['latency_ms']:.4g} ms{interval} {how} at {_shapes(row['shapes'])}")


def _shapes(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items())


@app.command()
def predict(
    models: Models,
    table: Annotated[str | None, Option(help="A latency table.  [default: this machine's cached one]")] = None,
    data: Data = None,
    shape: Shape = None,
    preprocess: Preprocess = None,
    as_json: Json = False,
) -> None:
    """Predict the models' latency from a table."""
    _print_times(
        compressnas.predict(*models, table=table, data=data, shape=shape, preprocess=preprocess), as_json, "predicted"
    )


@app.command()
def measure(
    models: Models,
    target: Target = "local",
    threads: Threads = None,
    data: Data = None,
    shape: Shape = None,
    preprocess: Preprocess = None,
    as_json: Json = False,
) -> None:
    """Measure the models' latency on the target."""
    rows = compressnas.measure(*models, target=target, threads=threads, data=data, shape=shape, preprocess=preprocess)
    _print_times(rows, as_json, "measured")


def _first_of(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


@app.command()
def inspect(
    model: Model,
    target: Target = "local",
    threads: Threads = None,
    data: Data = None,
    shape: Shape = None,
    preprocess: Preprocess = None,
    as_json: Json = False,
) -> None:
    """Show what can shrink, what cannot, and why."""
    found = compressnas.inspect(model, target=target, threads=threads, data=data, shape=shape, preprocess=preprocess)
    if as_json:
        typer.echo(json.dumps(found, indent=2))
        return
    typer.echo(
        f"{found['model']}: {found['latency_ms']:.3g} ms at {_shapes(found['shapes'])}. Shares are of that time."
    )
    if found["quantised"]:
        typer.echo("It is already quantised; `compress` needs the float model.")
    sections = {
        "groups": ("Widths that can shrink", lambda own: f"{own['units']:5} units  {_first_of(own['layers'])}"),
        "branches": ("Residual branches that can go", lambda own: f"into {own['join']}"),
        "frozen": ("Frozen widths", lambda own: f"{_first_of(own['layers'])}: {own['reason']}"),
    }
    for key, (title, line) in sections.items():
        typer.echo(f"\n{title}: {len(found[key])}")
        for own in found[key]:
            typer.echo(f"  {own['latency_share']:6.1%}  {line(own)}")


def main() -> None:
    # OpenMP's idle threads spin for milliseconds, which slows everything manyfold once another process needs a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    try:
        app()
    except CompressnasError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_status)
