"""How well latency tables predict, against times taken without the product's code.

python benchmarks/prediction.py plans MODEL.onnx...        unseen plans of a model profiled for 60 s
python benchmarks/prediction.py networks TABLE FOLDER      networks that the sweep never saw; FOLDER keeps their exports
python benchmarks/prediction.py rate MODEL.onnx TABLE      evaluations of T(α) a second
python benchmarks/prediction.py ssh MODEL.onnx ADDRESS     `profile` over SSH against locally
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import typer
from judging import session

import compressnas
from compressnas.compression.plan_latency import PlanLatency
from compressnas.compression.profiling import plan_layers
from compressnas.core.model import load_model
from compressnas.latency.predictor import Predictor
from compressnas.latency.table import read_table
from compressnas.levers.catalogue import LEVERS

app = typer.Typer()

TORCHVISION = "resnet34 resnext50_32x4d densenet121 googlenet squeezenet1_1 shufflenet_v2_x1_0 mobilenet_v3_small"
TORCHVISION += " efficientnet_b0 regnet_y_400mf mnasnet1_0 convnext_tiny alexnet"
TIMM = "mobilenetv1_100 resnet26d efficientnet_lite0 fbnetc_100 regnetx_004 seresnet18 dla34 vit_tiny_patch16_224"
# The sweep's design was corrected on those twenty, and never on these.
LATER = "vgg11 resnetv2_50 mobilenetv4_conv_small ghostnet_100 efficientnet_b1 tinynet_a semnasnet_100 cspresnet50"
LATER += " densenet169 convnext_atto"


def measured_ms(models: list[Path], feeds: list[dict]) -> np.ndarray:
    """The median of three passes over all the models, so that a slow minute spoils none."""
    passes = []
    for _ in range(3):
        passes.append([])
        for model, feed in zip(models, feeds, strict=True):
            runtime = session(model)
            times = []
            while len(times) < 4 or sum(times) < 0.08:
                start = time.perf_counter()
                runtime.run(None, feed)
                times.append(time.perf_counter() - start)
            passes[-1].append(1000 * np.median(times[1:]))
    return np.median(passes, axis=0)


def errors(predicted: np.ndarray, measured: np.ndarray) -> dict[str, float]:
    off = np.asarray(predicted) / measured - 1
    figures = {"mean": np.abs(off).mean(), "bias": off.mean(), "within_10": (np.abs(off) <= 0.1).mean()}
    return {name: round(100 * float(figure), 1) for name, figure in figures.items()}


def _latency(model: Path, table: Path) -> PlanLatency:
    entries = read_table(table)
    return PlanLatency(plan_layers(load_model(model), list(LEVERS), entries, "int8"), Predictor(entries))


@app.command()
def plans(models: list[Path], count: int = 40, keep: Path | None = None) -> None:
    for model in models:
        with tempfile.TemporaryDirectory() as name:
            folder = keep / model.parent.name if keep else Path(name)
            random = np.random.default_rng(12345)
            folder.mkdir(parents=True, exist_ok=True)
            latency = _latency(model, table := compressnas.profile(model, out=folder / "table.json", time_limit="60s"))
            space = latency.layers.plans
            drawn = []
            files = []
            for index in range(count):
                last = space.everything.last
                size = random.uniform(0.1, 0.8)
                plan = np.rint(np.clip(size + random.uniform(-0.3, 0.3, len(last)), 0, 1) * last).astype(int)
                for lever, share in (("rank", 0.4), ("depth", 0.15), ("resolution", 0.5)):
                    plan[space.span(lever)] *= random.random(len(space.span(lever))) < share
                precision = space.span("precision")
                plan[precision] = random.random(len(precision)) < 0.9
                plan[precision[0]] = index % 2
                drawn.append(plan)
                files.append(folder / f"{index}.onnx")
                files[-1].write_bytes(space.skeleton(plan))
            truth = measured_ms(files, [space.loaded.feed] * count)
            by_plan = latency(np.array(drawn))
            by_file = np.array([row["latency_ms"] for row in compressnas.predict(*files, table=table)])
            np.savez(folder / "times.npz", plans=drawn, truth=truth)
            for kind, rows in (("float", slice(0, None, 2)), ("int8", slice(1, None, 2))):
                found = {"T": errors(by_plan[rows], truth[rows]), "predict": errors(by_file[rows], truth[rows])}
                print(json.dumps({"model": str(model), "precision": kind, **found}), flush=True)


def _exported(folder: Path, names: list[str]) -> list[Path]:
    for name in (name for name in names if not (folder / f"{name}.onnx").exists()):
        import timm
        import torch
        import torchvision

        model = torchvision.models.get_model(name) if name in TORCHVISION.split() else timm.create_model(name)
        for part in model.modules():  # Fresh statistics keep the activations away from denormal numbers.
            if isinstance(part, torch.nn.BatchNorm2d):
                part.momentum = 1.0
        with torch.no_grad():
            model(torch.randn(2, 3, 224, 224))
        torch.onnx.export(model.eval(), (torch.zeros(1, 3, 224, 224),), folder / f"{name}.onnx", dynamo=False)
    return [folder / f"{name}.onnx" for name in names]


@app.command()
def networks(table: Path, folder: Path, later: bool = False) -> None:
    folder.mkdir(exist_ok=True)
    names = LATER.split() if later else [*TORCHVISION.split(), *TIMM.split()]
    files = _exported(folder, names)
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    truth = measured_ms(files, [{session(file).get_inputs()[0].name: image} for file in files])
    predicted = []
    for file, ms in zip(files, truth, strict=True):
        try:
            predicted.append(compressnas.predict(file, table=table)[0]["latency_ms"])
        except compressnas.InputError as error:
            print(error)
            predicted.append(0)
        print(f"{file.stem:24} {ms:8.2f} ms {predicted[-1] / ms - 1:+7.1%}", flush=True)
    print(json.dumps(errors(predicted, truth)))


@app.command()
def rate(model: Path, table: Path) -> None:
    latency = _latency(model, table)
    last = latency.layers.plans.everything.last
    drawn = np.random.default_rng(0).integers(last + 1, size=(50_000, len(last)))
    start = time.perf_counter()
    latency(drawn)
    print(f"{len(drawn) / (time.perf_counter() - start):.0f} plans a second")


@app.command()
def ssh(model: Path, address: str) -> None:
    for target in (address, "local"):  # The first pays for the imports.
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            compressnas.profile(model, target=target, out=Path(folder, "table.json"), levers="precision")
            print(f"{target[:5]}: {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    app()
