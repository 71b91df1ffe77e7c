"""Searches by training against the usual widths, random search and an LSTM. Every network found is then trained alike.

python benchmarks/widths.py lenet TRAIN.npz TEST.npz       Fashion-MNIST, with `input` and `labels`
python benchmarks/widths.py lstm TRAIN.txt TEST.txt        Penn Treebank characters
python benchmarks/widths.py cell TRAIN.txt TEST.txt        a found recurrent cell beside an LSTM that is as fast
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from judging import score, speedup

import compressnas
from compressnas.samples.text import Text
from compressnas.spaces import widths as networks

app = typer.Typer()


class Contest:
    """A contest trains each network that a search finds as the usual one was trained, and compares them."""

    def __init__(self, build: Callable[..., Any], usual: list[int], train: Path, test: Path, epochs: int) -> None:
        self._build = build
        self.usual = usual
        self._train = train
        self._test = test
        self._epochs = epochs
        self._folder = tempfile.TemporaryDirectory()
        self.feed = {"input": np.load(test)["input"][:1]}

    def search(self, space: Any, **options: Any) -> dict[str, Any]:
        return compressnas.search(space, data=self._train, epochs=0, **options).report

    def only(self, widths: list[int]) -> compressnas.Widths:
        return compressnas.Widths(self._build, widths, widths)

    def trained(self, widths: list[int], seed: int) -> Path:
        folder = Path(self._folder.name, f"{widths} {seed}")
        if not folder.exists():
            options = {"strategy": "random", "steps": 1, "workers": 1, "epochs": self._epochs, "seed": seed}
            compressnas.search(self.only(widths), folder, data=self._train, **options)
        return folder / "model.onnx"

    def usual_ms(self, seed: int) -> float:
        return compressnas.measure(self.trained(self.usual, seed))[0]["latency_ms"]

    def report(self, name: str, widths: list[int], seed: int, **facts: object) -> None:
        model = self.trained(widths, seed)
        faster = speedup(self.trained(self.usual, seed), model, self.feed, 1.5)
        row = {"name": name, "seed": seed, "widths": widths, "speedup": faster, "score": score(model, self._test)}
        print(json.dumps(row | facts), flush=True)

    def run(self, name: str, space: compressnas.Widths, **options: Any) -> int:
        report = self.search(space, surrogate=True, **options)
        used = report["search"]["evaluations"]
        self.report(
            name, json.loads(report["architecture"]), options["seed"], evaluations=used, status=report["status"]
        )
        return used


def windows(train: Path, test: Path, folder: str) -> Path:
    text = Text(test, Text(train).vocabulary)
    inputs, labels = (np.array([list(text[i].values())[part] for i in range(1000)], np.int64) for part in (0, 1))
    np.savez(path := Path(folder, "test.npz"), input=inputs, labels=labels)
    return path


@app.command()
def lenet(train: Path, test: Path, seeds: str = "0,1,2", steps: int = 300, evaluations: int = 36) -> None:
    space = compressnas.Widths(networks.lenet, [2, 4, 16, 16], [16, 48, 256, 128], [2, 4, 16, 16])
    contest = Contest(networks.lenet, [6, 16, 120, 84], train, test, epochs=3)
    for seed in map(int, seeds.split(",")):
        contest.report("usual", contest.usual, seed)
        shared = {"steps": steps, "seed": seed}
        usual = contest.search(contest.only(contest.usual), strategy="random", workers=1, **shared)
        goals = {"latency": {"budget": f"{contest.usual_ms(seed):.5f}ms"}}
        goals["accuracy"] = goals["latency"] | {"min_score": usual["search"]["winner_score"]}
        for name, goal in goals.items():
            used = contest.run(f"greedy at its {name}", space, evaluations=evaluations, **goal, **shared)
            contest.run(f"random at its {name}", space, strategy="random", evaluations=used, **goal, **shared)


@app.command()
def lstm(train: Path, test: Path, steps: int = 100, evaluations: int = 20, characters: int = 1_300_000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        short = Path(folder, "train.txt")
        short.write_text(train.read_text()[:characters] + Text(train).vocabulary)
        contest = Contest(networks.lstm, [256] * 3, short, windows(train, test, folder), epochs=1)
        contest.report("usual", contest.usual, 0)
        space = compressnas.Widths(networks.lstm, [32] * 3, [384] * 3)
        budget = f"{contest.usual_ms(0) / 1.3:.4f}ms"
        contest.run("greedy", space, budget=budget, evaluations=evaluations, steps=steps, seed=0, time_limit="30m")


def lstm_as_fast_as(model: Path, vocabulary: int, folder: str) -> tuple[int, float]:
    """The width of two layers, and their speed-up over the model."""
    tokens = np.zeros((1, 64), np.int64)
    path = Path(folder, "lstm.onnx")
    ratios = {}
    for width in range(64, 321, 16):
        network = networks.lstm([width] * 2, compressnas.Task((64,), vocabulary, vocabulary))
        torch.onnx.export(network, (torch.tensor(tokens),), path, input_names=["input"], dynamo=False)
        ratios[width] = speedup(model, path, {"input": tokens}, 0.6)
    return min(ratios.items(), key=lambda pair: abs(np.log(pair[1])))


@app.command()
def cell(train: Path, test: Path, steps: int = 40, evaluations: int = 48) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = {"strategy": "reinforce", "steps": steps, "evaluations": evaluations, "epochs": 1}
        found = compressnas.search("rnn-cell", f"{folder}/cell", data=train, **options)
        held_out = windows(train, test, folder)
        facts = {key: found.report[key] for key in ("message", "architecture", "search", "seconds")}
        print(json.dumps({"score": score(found.path, held_out)} | facts), flush=True)
        width, faster = lstm_as_fast_as(found.path, len(Text(train).vocabulary), folder)
        contest = Contest(networks.lstm, [width] * 2, train, held_out, epochs=1)
        contest.report("lstm", contest.usual, 0, speedup_over_the_cell=faster)


if __name__ == "__main__":
    app()
