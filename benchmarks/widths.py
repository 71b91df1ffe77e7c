"""Width optimisation against the usual widths and against random search. Every network is then trained alike.

python benchmarks/widths.py lenet TRAIN.npz TEST.npz       Fashion-MNIST, with `input` and `labels`
python benchmarks/widths.py lstm TRAIN.txt TEST.txt        Penn Treebank characters
"""

import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
import typer
from judging import speedup

import compressnas
from compressnas.pipeline.course import Course
from compressnas.samples.text import Text
from compressnas.scoring.training import held_out, training_steps
from compressnas.spaces import widths as networks

app = typer.Typer()
CPU = torch.device("cpu")


class Contest:
    def __init__(self, space: compressnas.Widths, usual: list[int], train: Path, test: tuple, steps: int) -> None:
        self.space, self.usual, self._train, self._steps = space, tuple(usual), train, steps
        self._course, self._folder = Course(train, None, {}, None, None, 0, CPU), tempfile.TemporaryDirectory()
        self._fitting = self._course.trained_score(10**6).fitting
        self._test = [(x, y, None) for x, y in zip(*(own.split(500) for own in test), strict=True)]
        self.usual_ms = compressnas.measure(self._file(self.usual))[0]["latency_ms"]
        self.tested = cache(self._tested)

    def _file(self, widths: tuple[int, ...]) -> Path:
        path = Path(self._folder.name, f"{widths}.onnx")
        path.write_bytes(self._course.exported(self.space, self.space.function(widths, self._course.task)))
        return path

    def _tested(self, widths: tuple[int, ...], seed: int) -> tuple[float, float]:
        torch.manual_seed(seed)
        network, (inputs, labels) = self.space.function(widths, self._course.task), self._fitting
        picks = torch.randint(len(inputs), (self._steps, 64 if labels.ndim == 1 else 32))
        list(training_steps(network, ((inputs[own], labels[own], None) for own in picks), self._steps, CPU))
        return held_out(network, self._test, CPU)

    def report(self, name: str, widths: tuple[int, ...], seed: int, **facts: object) -> None:
        feed = {self._course.name: self._fitting[0][:1].numpy()}
        faster = speedup(self._file(self.usual), self._file(widths), feed, 1.5)
        accuracy, bits = self.tested(widths, seed)
        row = {"name": name, "seed": seed, "widths": widths, "speedup": faster, "accuracy": accuracy, "bits": bits}
        print(json.dumps(row | facts), flush=True)

    def run(self, strategy: str, faster: float, seed: int, steps: int, evaluations: int) -> int:
        options = {
            "budget": f"{self.usual_ms / faster:.5f}ms",
            "evaluations": evaluations,
            "steps": steps,
            "seed": seed,
        }
        report = compressnas.search(
            self.space, data=self._train, strategy=strategy, epochs=0, surrogate=True, **options
        ).report
        used = report["search"]["evaluations"]
        self.report(f"{strategy} at {faster}x", tuple(json.loads(report["architecture"])), seed, evaluations=used)
        return used


@app.command()
def lenet(train: Path, test: Path, seeds: int = 3, steps: int = 400, evaluations: int = 40) -> None:
    space = compressnas.Widths(networks.lenet, [2, 4, 16, 16], [16, 32, 256, 128], [2, 4, 16, 16])
    arrays = np.load(test)
    contest = Contest(space, [6, 16, 120, 84], train, [torch.tensor(arrays[own]) for own in ("input", "labels")], 3000)
    for seed in range(seeds):
        contest.report("usual", contest.usual, seed)
        for faster in (1, 1.5):
            contest.run("random", faster, seed, steps, contest.run("ratio-greedy", faster, seed, steps, evaluations))


@app.command()
def lstm(train: Path, test: Path, steps: int = 100, final_steps: int = 400, evaluations: int = 24) -> None:
    text = Text(test, Text(train).vocabulary)
    windows = [torch.tensor(np.array([list(text[i].values())[own] for i in range(1000)])).long() for own in (0, 1)]
    contest = Contest(compressnas.Widths(networks.lstm, [32] * 3, [384] * 3), [256] * 3, train, windows, final_steps)
    contest.report("usual", contest.usual, 0)
    contest.run("ratio-greedy", 1.3, 0, steps, evaluations)


if __name__ == "__main__":
    app()
