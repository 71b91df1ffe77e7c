"""Speed-ups and scores, measured without any of the product's code."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
from scipy.special import log_softmax

Feed = dict[str, np.ndarray]


def processor() -> str:
    """Virtual machines give many processors one name, so the family and the instructions that matter are added."""
    facts = dict(re.findall(r"^(model name|cpu family|flags)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M))
    flags = [flag for flag in ("avx2", "avx512_vnni", "avx512_bf16") if flag in facts.get("flags", "").split()]
    return ", ".join([facts.get("model name", "CPU"), f"family {facts.get('cpu family')}", *flags])


def session(model: Path, threads: int = 1) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    return ort.InferenceSession(model, options)


def single_feeds(archive: Path) -> Iterator[Feed]:
    arrays = {name: array for name, array in np.load(archive).items() if name != "labels"}
    for index in range(max(len(array) for array in arrays.values() if array.ndim)):
        yield {name: array[index, None] if array.ndim else array for name, array in arrays.items()}


def speedup(original: Path, result: Path, feed: Feed, seconds: float = 6) -> float:
    """The median ratio of warm runs taken in turns, over three loads, on one thread."""
    ratios = []
    for _ in range(3):
        pair = (session(original), session(result))
        end = time.perf_counter() + seconds / 3
        while time.perf_counter() < end:
            times = []
            for runtime in pair:
                runtime.run(None, feed)
                start = time.perf_counter()
                runtime.run(None, feed)
                times.append(time.perf_counter() - start)
            ratios.append(times[0] / times[1])
    return float(np.median(ratios))


@cache
def score(model: Path, archive: Path) -> float:
    """Top-1 accuracy in percent or, where each sample has a sequence of labels, bits per symbol."""
    runtime = session(model, threads=0)
    labels = np.load(archive)["labels"]
    scores = np.concatenate([runtime.run(None, feed)[0] for feed in single_feeds(archive)])
    if labels.ndim == 1:
        return 100 * float((scores.argmax(1) == labels).mean())
    return float(-np.take_along_axis(log_softmax(scores, axis=2), labels[..., None], 2).mean() / np.log(2))


def run_command(arguments: Sequence[object], cache: Path, log: Path) -> dict[str, float]:
    """Run compressnas as a user would. Gives its exit status, wall time and peak memory."""
    command = [sys.executable, "-m", "compressnas", *map(str, arguments)]
    start = time.perf_counter()
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | {"COMPRESSNAS_CACHE": str(cache)}
        )
        peak_kb = 0
        while process.poll() is None:  # Not getrusage, whose figure starts from this process's own.
            with suppress(OSError, TypeError):
                peak_kb = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
            time.sleep(0.1)
    return {
        "exit": process.returncode,
        "seconds": round(time.perf_counter() - start, 1),
        "peak_gb": round(peak_kb / 1e6, 2),
    }
