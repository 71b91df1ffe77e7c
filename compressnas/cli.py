"""The command line. It parses arguments, calls the Python function of the same name, and prints."""

import gc
import json
import os
import sys
import time
from typing import Annotated, Any

import typer
from typer import Argument, Option

import compressnas
from compressnas.errors import CompressnasError, InputError, is_out_of_memory
from compressnas.reporting.text import printable

GOAL_MISSED, INTERRUPTED = 3, 130
_WRITTEN = ("model", "closest", "report")

app = typer.Typer(help=compressnas.__doc__, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_MODEL_HELP = "An .onnx or .pt2 file, timm:NAME, torchvision:NAME or package.module:factory."
_DATA_HELP = "Samples: an .npz keyed by input name, an .npy, a video, or a folder of images, sounds, videos or arrays."
_STRATEGIES = "rmi, evolution, reinforce, random, gain-greedy, ratio-greedy, double-greedy, random-double-greedy"
Model = Annotated[str, Argument(help=_MODEL_HELP)]
Models = Annotated[list[str], Argument(help=_MODEL_HELP)]
Data = Annotated[str | None, Option(help=f"{_DATA_HELP} They give the shape to time.")]
_TARGET_HELP = "A name from `compressnas targets`, a .toml file, ssh://user@host[/NAME] or adb://SERIAL[/NAME]."
Target = Annotated[str, Option(help=_TARGET_HELP)]
TargetOrTable = Annotated[str | None, Option(help=f"{_TARGET_HELP}  [default: local]")]
Table = Annotated[str | None, Option(help="Use this latency table.")]
Out = Annotated[str, Option(help="The folder for the model and its reports.")]
Batch = Annotated[int | None, Option(help="The batch size to time.  [default: the model's, or 1]")]
Percentile = Annotated[str | None, Option(help="Time the tail, as in 99.  [default: the median]")]
OrtLibrary = Annotated[str | None, Option(help="For adb: libonnxruntime.so or an .aar, in place of the download.")]
Compute = Annotated[str, Option(help="Where training runs: auto, cpu or cuda.")]
Threads = Annotated[int | None, Option(help="Threads of the deployed runtime.  [default: the target's, 1]")]
Levers = Annotated[str, Option(help="Some of the levers, as in width,precision.")]
Shape = Annotated[list[str] | None, Option(help="The shape to time, as 1x3x224x224 or NAME=1x3x224x224. Repeatable.")]
Preprocess = Annotated[
    str | None, Option(help="For images: imagenet, unit, symmetric, raw, caffe, or 'size=224 mean=.5 std=.5'.")
]
Tokenizer = Annotated[str | None, Option(help="A tokenizer.json, for --data that is a .txt file of sentences.")]
Labels = Annotated[
    str | None, Option(help="COCO JSON, a folder of YOLO text files or masks, transcripts, or a table of classes.")
]
Confidence = Annotated[float, Option(help="Of the one-sided bound that must clear the quality floor.")]
_KINDS = "classes, regression, embedding, dense, boxes, ctc or state"
Outputs = Annotated[
    list[str] | None, Option(help=f"What an output means, as NAME=KIND: {_KINDS}. Repeatable.  [default: detected]")
]
TimeLimit = Annotated[str, Option(help="For the whole command, as 90s or 10m.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _call(name: str, options: dict[str, Any]) -> Any:
    gc.disable()  # Searching the imported libraries for garbage, now and at the exit, would take a third of a second.
    function = getattr(compressnas, name)
    gc.freeze()
    gc.enable()
    keywords = {key: value for key, value in options.items() if key not in ("models", "as_json")}
    return function(*options.get("models") or (), **keywords)


def _say(text: str, error: bool = False) -> None:
    typer.echo("\n".join(map(printable, text.split("\n"))), err=error)


def _say_notes(report: dict[str, Any]) -> None:
    for note in report.get("notes", ()):
        _say(f"Note: {note}", error=True)


def _conclude(found: Any) -> None:
    results = found if isinstance(found, list) else [found]
    _say_notes(results[0].report)
    for result in results:
        missed = result.status == "missed"
        reasons = result.report.get("dropped_levers", {})
        dropped = [f"The lever {name} was left out. {reason}" for name, reason in reasons.items()]
        files = sorted(
            str(path) for path in result.folder.iterdir() if path.stem in _WRITTEN and path.suffix != ".json"
        )
        _say(" ".join([result.report["message"], *result.report["interface_changes"], *dropped]), missed)
        _say(f"Wrote {', '.join(files)} and report.json ({result.status}).", missed)
    if any(result.report.get("interrupted") for result in results):
        raise typer.Exit(INTERRUPTED)
    if any(result.status == "missed" for result in results):
        raise typer.Exit(GOAL_MISSED)


@app.command()
def compress(
    model: Model,
    data: Annotated[str, Option(help=_DATA_HELP)],
    out: Out,
    budget: Annotated[str | None, Option(help="A latency goal, as 8ms or 120fps. Several: 8ms,4ms.")] = None,
    speedup: Annotated[str | None, Option(help="A latency goal, as a factor. Several: 2,3,4.")] = None,
    max_drop: Annotated[float | None, Option(help="A quality goal: the points that may be lost.")] = None,
    target: TargetOrTable = None,
    table: Table = None,
    threads: Threads = None,
    batch: Batch = None,
    ort_library: OrtLibrary = None,
    percentile: Percentile = None,
    levers: Levers = "all",
    strategy: Annotated[str, Option(help=f"How plans are searched: greedy, {_STRATEGIES}.")] = "greedy",
    time_limit: TimeLimit = "10m",
    min_fidelity: Annotated[
        float | None, Option(help="The quality floor.  [default: 0.9, or 0 with --max-drop]")
    ] = None,
    confidence: Confidence = 0.9,
    outputs: Outputs = None,
    seed: int = 0,
    shape: Shape = None,
    tokenizer: Tokenizer = None,
    labels: Labels = None,
    preprocess: Preprocess = None,
    device: Compute = "auto",
) -> None:
    """Shrink a model to a latency or quality goal, and verify it on the target."""
    _conclude(_call("compress", locals() | {"progress": True, "started": time.monotonic()}))


@app.command()
def search(
    space: Annotated[str, Option(help="nb201, darts, chain, macro, rnn-cell, nb101, widths or package.module:space.")],
    out: Out,
    data: Annotated[str | None, Option(help=f"{_DATA_HELP} Or a .txt file, for a language model.")] = None,
    teacher: Annotated[str | None, Option(help=f"A trained model for the task. {_MODEL_HELP}")] = None,
    budget: Annotated[str | None, Option(help="A latency limit, as 8ms or 120fps.")] = None,
    min_score: Annotated[float | None, Option(help="Find the fastest network with this score, not the best.")] = None,
    strategy: Annotated[str | None, Option(help=f"{_STRATEGIES}.  [default: rmi; ratio-greedy for widths]")] = None,
    score: Annotated[str | None, Option(help="rmi or train.  [default: rmi, or train without a teacher]")] = None,
    evaluations: Annotated[int | None, Option(help="The most candidates to score.  [default: 1000]")] = None,
    epochs: Annotated[
        int | None, Option(help="Of the winner's training; 0 gives only the reports.  [default: 30]")
    ] = None,
    time_limit: Annotated[str, Option(help="For the search, without the winner's training.")] = "10m",
    published: Annotated[
        bool, Option("--published", help="RMI with the paper's slower settings, and its mode.")
    ] = False,
    steps: Annotated[int | None, Option(help="Training steps for each candidate's score.")] = None,
    benchmark: Annotated[str | None, Option(help="A CSV table of architectures to search within.")] = None,
    score_column: Annotated[str | None, Option(help="Look scores up in this column; higher is better.")] = None,
    latency_column: Annotated[str | None, Option(help="Look latencies up in this column, in ms.")] = None,
    params_column: Annotated[str | None, Option(help="The column of parameters, for the report.")] = None,
    time_column: Annotated[str | None, Option(help="The column of training times, for the report.")] = None,
    network: Annotated[str | None, Option(help="For widths: lenet, mlp, lstm or package.module:function.")] = None,
    min_widths: Annotated[str | None, Option(help="For widths: the least of each layer, as 2,4,16.")] = None,
    max_widths: Annotated[str | None, Option(help="For widths: the greatest of each layer.")] = None,
    width_steps: Annotated[
        str | None, Option(help="For widths: one step, or each layer's.  [default: its least]")
    ] = None,
    encoding: Annotated[str, Option(help="The greedy strategies' items: linear or exponential.")] = "exponential",
    surrogate: Annotated[
        bool, Option("--surrogate", help="Let a regression save the greedy ones evaluations.")
    ] = False,
    workers: Annotated[int | None, Option(help="Candidates scored at once.  [default: one a core]")] = None,
    ray: Annotated[str | None, Option(help="Score on the Ray cluster at this address.")] = None,
    candidate_timeout: Annotated[str, Option(help="A candidate that takes longer has failed.")] = "20m",
    target: TargetOrTable = None,
    table: Table = None,
    threads: Threads = None,
    batch: Batch = None,
    percentile: Percentile = None,
    ort_library: OrtLibrary = None,
    min_fidelity: Annotated[
        float | None, Option(help="The floor for agreement.  [default: 0.9 with a teacher, else 0.05 with the labels]")
    ] = None,
    confidence: Confidence = 0.9,
    seed: int = 0,
    shape: Shape = None,
    preprocess: Preprocess = None,
    device: Compute = "auto",
) -> None:
    """Find an architecture under a latency budget, train it, and verify it on the target."""
    _conclude(_call("search", locals() | {"progress": True, "started": time.monotonic()}))


@app.command()
def export(
    model: Model,
    out: Out,
    target: Target = "local",
    precision: Annotated[str | None, Option(help="fp16 or int8, judged on --data.  [default: the model's own]")] = None,
    min_fidelity: Annotated[float | None, Option(help="The quality floor for --precision.  [default: 0.9]")] = None,
    confidence: Confidence = 0.9,
    outputs: Outputs = None,
    threads: Threads = None,
    batch: Batch = None,
    ort_library: OrtLibrary = None,
    data: Data = None,
    shape: Shape = None,
    tokenizer: Tokenizer = None,
    labels: Labels = None,
    preprocess: Preprocess = None,
) -> None:
    """Write a model as one ONNX file, with an engine on a TensorRT target, checked there."""
    _conclude(_call("export", locals()))


@app.command()
def compare(
    original: Model,
    other: Annotated[str, Argument(help="A model with the same inputs and outputs, to judge as its replacement.")],
    data: Annotated[str, Option(help=_DATA_HELP)],
    out: Annotated[str | None, Option(help="A folder for the reports.")] = None,
    target: Target = "local",
    min_fidelity: Annotated[float | None, Option(help="Exit 3 unless this fidelity is shown.")] = None,
    max_drop: Annotated[float | None, Option(help="Exit 3 unless the drop is shown to be within this.")] = None,
    confidence: Confidence = 0.9,
    outputs: Outputs = None,
    threads: Threads = None,
    batch: Batch = None,
    percentile: Percentile = None,
    ort_library: OrtLibrary = None,
    shape: Shape = None,
    tokenizer: Tokenizer = None,
    labels: Labels = None,
    preprocess: Preprocess = None,
    as_json: Json = False,
) -> None:
    """Time two models on the target, and judge the second against the first."""
    report = _call("compare", locals())
    _say_notes(report)
    _say(json.dumps(report, indent=2) if as_json else report["message"])
    if report["status"] == "missed" and (min_fidelity is not None or max_drop is not None):
        raise typer.Exit(GOAL_MISSED)


@app.command()
def targets(
    names: Annotated[list[str] | None, Argument(help=f"{_TARGET_HELP} With none, they are listed.")] = None,
    target: Annotated[str | None, Option(help="The same as naming it.")] = None,
    self_test: Annotated[bool, Option("--self-test", help="Also run a small network in each precision.")] = False,
    ort_library: OrtLibrary = None,
    as_json: Json = False,
) -> None:
    """List the targets, or check that one answers and say what it needs."""
    rows = compressnas.targets(*names or (), *filter(None, [target]), self_test=self_test, ort_library=ort_library)
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
        return
    for row in rows:
        state = f"To use it: {row['needs']}" if row["needs"] else "Ready"
        typer.echo(f"{row['name']:17} {row['description']}\n{'':17} {state}.")
        for test in row.get("self_test", ()):
            outcome = f"{test['latency_ms']:.3g} ms, outputs within {test['error']:.1%}"
            typer.echo(f"{'':17} {test['precision']} works: {outcome}.")


@app.command()
def profile(
    models: Annotated[list[str] | None, Argument(help=f"{_MODEL_HELP} With none, common layers are swept.")] = None,
    target: Target = "local",
    out: Annotated[str | None, Option(help="The table to write or extend.  [default: the target's cached one]")] = None,
    threads: Threads = None,
    batch: Batch = None,
    ort_library: OrtLibrary = None,
    levers: Levers = "all",
    merge: Annotated[list[str] | None, Option(help="Add this table to --out, and measure nothing. Repeatable.")] = None,
    plot: Annotated[str | None, Option(help="Draw the staircase of time against width into this .svg or .png.")] = None,
    data: Data = None,
    shape: Shape = None,
    preprocess: Preprocess = None,
    time_limit: TimeLimit = "10m",
) -> None:
    """Measure a latency table that covers the models' plans, or common layers."""
    typer.echo(f"Wrote {_call('profile', locals() | {'progress': True})}.")


def _print_times(rows: list[dict[str, Any]], as_json: bool, how: str) -> None:
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
        return
    for row in rows:
        interval = " ({:.4g} to {:.4g})".format(*row["interval_ms"]) if "interval_ms" in row else ""
        typer.echo(f"{row['model']}: {row['latency_ms']:.4g} ms{interval} {how} at {_shapes(row['shapes'])}")
        for layer, ms in row.get("estimated_ms", {}).items():
            typer.echo(f"  The table does not cover {layer!r}; its {ms:.2g} ms are estimated from similar layers.")


def _shapes(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items())


@app.command()
def predict(
    models: Models,
    table: Annotated[str | None, Option(help="A latency table.  [default: this machine's cached one]")] = None,
    batch: Batch = None,
    data: Data = None,
    shape: Shape = None,
    preprocess: Preprocess = None,
    as_json: Json = False,
) -> None:
    """Predict the models' latency from a table."""
    _print_times(_call("predict", locals()), as_json, "predicted")


@app.command()
def measure(
    models: Models,
    target: Target = "local",
    percentile: Percentile = None,
    threads: Threads = None,
    batch: Batch = None,
    ort_library: OrtLibrary = None,
    data: Data = None,
    shape: Shape = None,
    preprocess: Preprocess = None,
    as_json: Json = False,
) -> None:
    """Measure the models' latency on the target."""
    _print_times(_call("measure", locals()), as_json, "measured")


def _first_of(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


@app.command()
def inspect(
    model: Model,
    target: Target = "local",
    threads: Threads = None,
    batch: Batch = None,
    ort_library: OrtLibrary = None,
    data: Data = None,
    shape: Shape = None,
    tokenizer: Tokenizer = None,
    preprocess: Preprocess = None,
    outputs: Outputs = None,
    as_json: Json = False,
) -> None:
    """Show what the outputs mean, what can shrink, what cannot, and why."""
    found = _call("inspect", locals())
    if as_json:
        typer.echo(json.dumps(found, indent=2))
        return
    typer.echo(
        f"{found['model']}: {found['latency_ms']:.3g} ms at {_shapes(found['shapes'])}. Shares are of that time."
    )
    if found["quantised"]:
        typer.echo("It is already quantised; `compress` needs the float model.")
    _say("Outputs: " + ", ".join(f"'{output['name']}' ({output['kind']})" for output in found["outputs"]) + ".")
    sections = {
        "groups": ("Widths that can shrink", lambda part: f"{part['units']:5} units  {_first_of(part['layers'])}"),
        "branches": ("Residual branches that can go", lambda part: f"into {part['join']}"),
        "frozen": ("Frozen widths", lambda part: f"{_first_of(part['layers'])}: {part['reason']}"),
    }
    for key, (title, line) in sections.items():
        typer.echo(f"\n{title}: {len(found[key])}")
        for part in found[key]:
            _say(f"  {part['latency_share']:6.1%}  {line(part)}")


def main() -> None:
    # OpenMP's idle threads spin for milliseconds, which slows everything manyfold once another process needs a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    try:
        app()
    except CompressnasError as error:
        _say(f"Error: {error}", error=True)
        sys.exit(error.exit_status)
    except OSError as error:  # A full disk or a folder that may not be written, wherever it is met.
        _say(f"Error: {error}; mend that and run again, which resumes.", error=True)
        sys.exit(InputError.exit_status)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        _say("Error: there is not enough memory; free some, raise any cap, or give a smaller --shape or --batch.", True)
        sys.exit(InputError.exit_status)
