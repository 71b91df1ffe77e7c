"""Score candidates side by side: in processes on this machine, or on a Ray cluster."""

import copyreg
import logging
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib import import_module
from queue import SimpleQueue
from typing import Any

import loky
import numpy as np
import torch
from torch import nn

from compressnas.errors import InputError, first_line, is_out_of_memory
from compressnas.spaces.family import Family, Task
from compressnas.strategies.space import Plan
from compressnas.training.compute import reuse_freed_memory

WORKERS_PER_GPU = 4
IDLE_SECONDS = 120  # After which a worker leaves, as it must if we were killed.
TIMED_OUT = "it timed out"
DIED = "its process died, perhaps for lack of memory"
GPU_FULL = "the GPU ran out of memory"

type Outcome = dict[str, Any]  # Its "score", which is None after an "error", and its "seconds".

# A function in a script or notebook is pickled with every part of torch that it seems to name, as `task.classes` does.
for _module in (torch.classes, torch.ops, torch.backends, torch.backends.cudnn, torch.backends.mkldnn):
    copyreg.pickle(type(_module), lambda module: (import_module, (module.__name__,)))


def _failure(cause: str, seconds: float) -> Outcome:
    return {"score": None, "error": cause, "seconds": seconds}


def _cause(error: Exception) -> str:
    if not is_out_of_memory(error):
        return first_line(error)
    return GPU_FULL if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) else DIED


@dataclass(frozen=True)
class Evaluator:
    """Scores a plan, in a worker. Every candidate starts from the same seed, whichever worker gets it."""

    family: Family
    task: Task
    shallow: bool
    score: Callable[[nn.Module, torch.device], float]
    seed: int
    device: str

    def __call__(self, plan: Plan) -> Outcome:
        start = time.monotonic()
        device = ("cuda" if torch.cuda.is_available() else "cpu") if self.device == "auto" else self.device
        try:
            torch.manual_seed(self.seed)
            score = self.score(self.family.build(np.array(plan), self.task, self.shallow), torch.device(device))
        except Exception as error:  # Users' code runs here, and one bad candidate must not end the search.
            return _failure(_cause(error), time.monotonic() - start)
        seconds = time.monotonic() - start
        return {"score": score, "seconds": seconds} if np.isfinite(score) else _failure("it diverged", seconds)


_installed: list[Evaluator] = []


def _install(evaluator: Evaluator) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the search to handle.
    _prepare(evaluator)


def _prepare(evaluator: Evaluator) -> None:
    torch.set_num_threads(1)
    reuse_freed_memory()
    _installed[:] = [evaluator]


def _evaluate(plan: Plan | None) -> Outcome | None:
    return None if plan is None else _installed[0](plan)


def _prepare_and_evaluate(evaluator: Evaluator, plan: Plan) -> Outcome:
    _prepare(evaluator)
    try:
        return evaluator(plan)
    finally:  # Ray's workers outlive a search, and others may need the memory.
        torch.cuda.empty_cache()


class _Process:
    """A worker on this machine. It starts with its first candidate, and again after one has ended it."""

    def __init__(self, evaluator: Evaluator, timeout: float, gpu: int | None) -> None:
        self._evaluator = evaluator
        self._timeout = timeout
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        self._environment = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": visible[gpu] if visible[0] else str(gpu)}
        self._executor: Any = None

    def __call__(self, plan: Plan) -> Outcome:
        if self._executor is None:
            self._executor = loky.ProcessPoolExecutor(
                1, timeout=IDLE_SECONDS, initializer=_install, initargs=(self._evaluator,), env=self._environment
            )
        executor = self._executor
        executor.submit(_evaluate, None).result()  # Starting up is not the candidate's time, nor its failure.
        start = time.monotonic()
        try:
            return executor.submit(_evaluate, plan).result(self._timeout)
        except (TimeoutError, BrokenExecutor) as error:
            self.close()
            cause = TIMED_OUT if isinstance(error, TimeoutError) else DIED
            return _failure(cause, time.monotonic() - start)

    def close(self) -> None:
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown(kill_workers=True)


class _RayTask:
    """A place for one candidate at a time on a Ray cluster."""

    def __init__(self, shared: Any, timeout: float, gpus: float) -> None:
        import ray

        self._shared = shared
        self._timeout = timeout
        # By default Ray ends a worker after each task on a GPU, and the next would spend its time on starting CUDA.
        self._remote = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=4, max_calls=0)(_prepare_and_evaluate)

    def __call__(self, plan: Plan) -> Outcome:
        import ray

        start = time.monotonic()
        task = self._remote.remote(self._shared, plan)
        try:
            return ray.get(task, timeout=self._timeout)
        except ray.exceptions.GetTimeoutError:
            ray.cancel(task, force=True)
            return _failure(TIMED_OUT, time.monotonic() - start)
        except ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError:
            return _failure(DIED, time.monotonic() - start)
        except ray.exceptions.RayTaskError as error:
            raise InputError(
                f"A Ray worker failed ({first_line(error.cause)}); install compressnas on every node."
            ) from error
        except ray.exceptions.RayError as error:
            raise InputError(f"The Ray cluster failed ({first_line(error)}); run again, which resumes.") from error

    def close(self) -> None:
        pass


class Workers:
    """Shares candidates out among workers."""

    def __init__(self, slots: Sequence[_Process | _RayTask], timeout: float) -> None:
        self.timeout = timeout
        self._slots = slots
        self._threads = ThreadPoolExecutor(len(slots))
        self._free: SimpleQueue[_Process | _RayTask] = SimpleQueue()
        self._closed = False
        for slot in slots:
            self._free.put(slot)

    def __len__(self) -> int:
        return len(self._slots)

    def score(self, plans: Sequence[Plan], record: Callable[[Plan, Outcome], None]) -> None:
        """Each outcome is recorded as it arrives. A candidate that found a GPU full is scored again, alone."""
        crowded_out: list[Plan] = []

        def one(plan: Plan) -> None:
            slot = self._free.get()
            try:
                outcome = slot(plan)
                if outcome.get("error") == GPU_FULL:
                    crowded_out.append(plan)
                elif not self._closed:  # Being stopped is no fault of the candidate's.
                    record(plan, outcome)
            finally:
                self._free.put(slot)

        list(self._threads.map(one, plans))
        if crowded_out:
            for slot in self._slots:  # An idle process keeps its memory.
                slot.close()
        for plan in crowded_out:
            outcome = self._slots[0](plan)
            if outcome.get("error") == GPU_FULL:
                raise InputError(
                    "The GPU ran out of memory for one candidate alone; free some or give --device cpu, "
                    "and run again, which resumes."
                )
            record(plan, outcome)

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for slot in self._slots:
            slot.close()


@contextmanager
def _cluster(address: str) -> Iterator[Any]:
    try:
        import ray
    except ImportError as error:
        raise InputError("Ray is not installed; install compressnas with its `ray` extra.") from error
    if ray.is_initialized():
        yield ray
        return
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
        raise InputError(
            f"There is no Ray cluster at {address} ({first_line(error)}); give HOST:6379 on one of its nodes, "
            "or ray://HOST:10001 from outside."
        ) from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _usual_count(cpus: int, gpus: int) -> int:
    return max(min(cpus, gpus * WORKERS_PER_GPU) if gpus else cpus, 1)


@contextmanager
def open_workers(evaluator: Evaluator, count: int | None, address: str | None, timeout: float) -> Iterator[Workers]:
    with ExitStack() as stack:
        slots: list[_Process | _RayTask]
        if address:
            ray = stack.enter_context(_cluster(address))
            resources = ray.cluster_resources()
            cpus = int(resources.get("CPU", 0))
            gpus = 0 if evaluator.device == "cpu" else int(resources.get("GPU", 0))
            task = _RayTask(ray.put(evaluator), timeout, 1 / WORKERS_PER_GPU if gpus else 0)
            slots = [task] * (count or _usual_count(cpus, gpus))
        else:
            gpus = torch.cuda.device_count() if evaluator.device in ("auto", "cuda") else 0
            count = count or _usual_count(loky.cpu_count(), gpus)
            slots = [_Process(evaluator, timeout, index % gpus if gpus else None) for index in range(count)]
        yield stack.enter_context(closing(Workers(slots, timeout)))
