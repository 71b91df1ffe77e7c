"""Journals: old ones, damaged ones, and what must never enter one."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import compressnas
from compressnas import InputError
from compressnas.files import cache_folder
from compressnas.nas.latency import SpaceLatency
from compressnas.scoring.journal import Journal
from compressnas.scoring.workers import DIED, Workers
from compressnas.spaces.nb201 import Nb201

(RELEASED,) = (Path(__file__).parent / "released").iterdir()  # Written by version 0.1.0, for the search below.
SAMPLES = {"image": (np.arange(40 * 64).reshape(40, 1, 8, 8) % 61 / 64).astype(np.float32), "labels": np.arange(40) % 4}
SEARCH = {"data": SAMPLES, "strategy": "random", "evaluations": 4, "steps": 2, "epochs": 0}


class InProcess:
    """A worker that needs no process."""

    def __init__(self, evaluator):
        self.evaluator = evaluator

    def __call__(self, plan):
        return self.evaluator(plan)

    def close(self):
        pass


@pytest.fixture(autouse=True)
def local_search(monkeypatch, tmp_path):
    def workers(evaluator, **_):
        return nullcontext(Workers([InProcess(evaluator)], 1200))

    monkeypatch.setenv("COMPRESSNAS_CACHE", str(tmp_path))
    monkeypatch.setattr("compressnas.commands.search.open_workers", workers)


def entries(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[1:]]


def scores(path):
    """A run's own entry is left out, since it belongs to the machine that the run was on."""
    return [entry for entry in entries(path) if entry["key"].startswith("score")]


def test_a_journal_of_the_first_release_opens_whole_and_its_search_scores_nothing_again():
    path = Path(shutil.copy(RELEASED, cache_folder("journals")))
    journal = Journal(RELEASED.stem)
    assert [journal.get(entry["key"]) for entry in entries(path)] == [entry["value"] for entry in entries(path)]
    report = compressnas.search("nb201", **SEARCH).report
    assert report["search"]["journal"] == str(path) and path.read_bytes().startswith(RELEASED.read_bytes())
    assert scores(path) == scores(RELEASED)
    assert [trial["architecture"] for trial in report["trials"]] == [
        entry["value"]["architecture"] for entry in scores(path)
    ]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("score a", {"scose": 1.0, "seconds": 1.0}),
        ("score a", {"score": "1.0", "seconds": 1.0}),
        ("score a", {"score": float("nan"), "seconds": 1.0}),
        ("score a", {"score": None, "seconds": 1.0}),
        ("score a", {"score": 1.0}),
        ("score a", [1.0]),
        ("run a", {"seconds": 5.0, "batch": 0}),
        ("run a", {"seconds": 5.0}),
        ("latency a", [[[0, 1]], [0.0]]),
        ("latency a", [[[0, 1]]]),
        ("format", "one"),
        (7, 1),
    ],
)
def test_a_damaged_line_that_is_still_json_is_skipped(key, value):
    sound = {"key": "score b", "value": {"score": 2, "seconds": 0.5}}
    lines = [{"key": key, "value": value}, [], None, sound]
    (cache_folder("journals") / "damaged.jsonl").write_text("\n".join(map(json.dumps, lines)))
    journal = Journal("damaged")
    assert journal.get(key) == (1 if key == "format" else None) and journal.get("score b") == sound["value"]


def test_a_search_scores_again_what_was_damaged():
    path = cache_folder("journals") / RELEASED.name
    path.write_text(RELEASED.read_text().replace('"score":', '"scose":', 1))
    assert compressnas.search("nb201", **SEARCH).report["search"]["failed"] == 0
    assert len(scores(path)) == len(scores(RELEASED)) + 1


@pytest.mark.parametrize("probes", [[[[0] * 5], [1.0]], [[[9] * 6], [1.0]], [[[0] * 6], [1.0, 2.0]]])
def test_probes_that_are_not_of_the_space_are_taken_again(monkeypatch, probes):
    monkeypatch.setattr(SpaceLatency, "key", "")
    monkeypatch.setattr(SpaceLatency, "_probe", lambda self, *_: self.learn([[1] * 6], [3.0]))
    latency = SpaceLatency(Nb201(), None, None)
    journal = type("Stored", (dict,), {"get": lambda self, key: probes})()
    latency.feasible(Nb201(), 10, 1, journal, lambda share: None)
    assert latency.times == [3.0]


class Cramped:
    """A score that runs out of memory on its first calls."""

    errors = []  # Apart from the instance, whose pickle names the journal.

    def __call__(self, network):
        if self.errors:
            raise self.errors.pop()
        return 1.0


def search_with(errors):
    Cramped.errors = errors
    return compressnas.search("nb201", **SEARCH, score=Cramped()).report


def test_a_candidate_that_finds_the_gpu_full_is_scored_again_alone():
    report = search_with([torch.OutOfMemoryError("CUDA out of memory")])
    assert [trial["score"] for trial in report["trials"]] == [1.0] * 4


def test_a_gpu_that_stays_full_ends_the_search_and_condemns_no_network():
    with pytest.raises(InputError, match="GPU ran out of memory"):
        search_with([torch.OutOfMemoryError("CUDA out of memory")] * 5)
    assert search_with([])["search"]["failed"] == 0


def test_a_candidate_without_host_memory_fails_for_this_run_only():
    assert [trial.get("error") for trial in search_with([MemoryError()])["trials"]] == [DIED, None, None, None]
    assert search_with([])["search"]["failed"] == 0
