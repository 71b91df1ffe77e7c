"""A runtime's models in numbered slots: used in this process, or sent over SSH and run there.

On a device it has only NumPy and the runtime, perhaps under Python 3.6. `runner.c` speaks the same messages. A message
is a count and that many parts, each a size and its bytes; numbers are little-endian int64. A request begins with the
name of a method, and a reply with an error, empty if there is none.
"""

import os
import struct
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

MIN_ROUNDS = 3
# In the order of ONNX's element types.
_TYPES = ["", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "", "bool", "float16", "float64"]
_TYPES += ["uint32", "uint64"]


class Slots(ABC):
    """The models that one runtime holds loaded, each under a number."""

    version: str

    def __init__(self, threads: int, provider: str) -> None:
        self._threads = threads
        self._provider = provider
        self._models: dict[int, Any] = {}
        self._repeats: dict[int, Callable[[], Any]] = {}  # `run` leaves a call here that runs its feed again.

    @abstractmethod
    def open(self, slot: int, model: bytes, profiled: bool) -> None: ...

    @abstractmethod
    def run(self, slot: int, feed: "dict[str, np.ndarray]") -> "list[np.ndarray]": ...

    @abstractmethod
    def end_profile(self, slot: int) -> bytes:
        """The runtime's record of the slot's runs so far."""

    def save(self, slot: int) -> "dict[str, bytes]":
        """The files that the runtime loads in place of the ONNX file, if any. The slot runs from them afterwards."""
        return {}

    def rounds(self, slots: "list[int]", seconds: float) -> np.ndarray:
        """As the slots take turns on their last feeds, each run's nanoseconds: by the clock, and on a processor."""
        times: list[tuple[float, float]] = []
        deadline = time.perf_counter() + seconds
        while len(times) < MIN_ROUNDS * len(slots) or time.perf_counter() < deadline:
            for repeat in map(self._repeats.__getitem__, slots):
                if len(slots) > 1:
                    repeat()  # Another has just emptied the caches.
                used = time.process_time()
                start = time.perf_counter()
                repeat()
                times.append((time.perf_counter() - start, time.process_time() - used))
        return np.array(times) * 1e9

    def close(self, slot: int) -> None:
        self._models.pop(slot, None)
        self._repeats.pop(slot, None)


class Sessions(Slots):
    """The slots of ONNX Runtime, each a session and the folder of its profile."""

    def __init__(self, threads: int, provider: str) -> None:
        import onnxruntime  # A device with another runtime lacks it.

        super().__init__(threads, provider)
        available = onnxruntime.get_available_providers()
        if provider not in available:
            raise RuntimeError(f"its ONNX Runtime has no {provider}, only {', '.join(available)}")
        self._runtime = onnxruntime
        self.version = onnxruntime.__version__

    def open(self, slot: int, model: bytes, profiled: bool) -> None:
        self.close(slot)
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.log_severity_level = 4
        # Idle threads of one session would otherwise spin through the next one's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        folder = tempfile.TemporaryDirectory() if profiled else None
        if folder:
            options.enable_profiling = True
            options.profile_file_prefix = f"{folder.name}/run"
        session = self._runtime.InferenceSession(model, options, providers=[self._provider])
        session.disable_fallback()
        if session.get_providers()[0] != self._provider:
            raise RuntimeError(f"{self._provider} did not start, and the CPU is no substitute")
        self._models[slot] = session, folder

    def run(self, slot: int, feed: "dict[str, np.ndarray]") -> "list[np.ndarray]":
        session, _ = self._models[slot]
        self._repeats[slot] = partial(session.run, None, feed)
        return self._repeats[slot]()

    def end_profile(self, slot: int) -> bytes:
        session, folder = self._models[slot]
        with folder:
            return Path(session.end_profiling()).read_bytes()


def packed(numbers: Any) -> bytes:
    return np.asarray(numbers, "<i8").tobytes()


def unpacked(part: bytes) -> "list[int]":
    return np.frombuffer(part, "<i8").tolist()


def tensor_parts(array: Any) -> "list[bytes]":
    """Its element type and shape, and its content. What is not a tensor of numbers has the type 0."""
    if not isinstance(array, np.ndarray) or array.dtype.name not in _TYPES:
        return [packed([0]), b""]
    return [packed([_TYPES.index(array.dtype.name), *array.shape]), array.tobytes()]


def tensor_of(header: bytes, content: bytes) -> Any:
    element, *shape = unpacked(header)
    return np.frombuffer(content, _TYPES[element]).reshape(shape).copy() if element else None


def send(stream: IO[bytes], parts: "list[bytes]") -> None:
    stream.write(packed(len(parts)))
    for part in parts:
        stream.write(packed(len(part)))
        stream.write(part)
    stream.flush()


def receive(stream: IO[bytes]) -> "list[bytes]":
    def exactly(size: int) -> bytes:
        content = stream.read(size)
        if len(content) < size:
            raise EOFError
        return content

    return [exactly(*struct.unpack("<q", exactly(8))) for _ in range(*struct.unpack("<q", exactly(8)))]


class _Server:
    """Answers each request with a method of the slots."""

    def __init__(self, slots: "type[Slots]") -> None:
        self._slots = slots
        self._models: dict[int, bytes] = {}

    def answer(self, method: bytes, numbers: "list[int]", parts: "list[bytes]") -> "list[bytes]":
        slot = numbers[0]
        if method == b"start":
            self._sessions = self._slots(numbers[0], parts[0].decode())
            return [self._sessions.version.encode()]
        if method == b"run":
            feed = {parts[i].decode(): tensor_of(parts[i + 1], parts[i + 2]) for i in range(0, len(parts), 3)}
            return [part for output in self._sessions.run(slot, feed) for part in tensor_parts(output)]
        if method == b"rounds":
            return [packed(self._sessions.rounds(numbers[1:], numbers[0] / 1e9))]
        if method == b"end_profile":
            return [self._sessions.end_profile(slot)]
        if method == b"save":
            return [part for name, content in self._sessions.save(slot).items() for part in (name.encode(), content)]
        if method == b"store":
            self._models[slot] = parts[0]
        elif method == b"open":
            self._sessions.open(slot, self._models[numbers[1]], bool(numbers[2]))
        else:
            self._sessions.close(slot)
        return []


def serve(slots: "type[Slots]") -> None:
    server = _Server(slots)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not land among the replies.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, numbers, *parts = receive(sys.stdin.buffer)
        try:
            reply = [b"", *server.answer(method, unpacked(numbers), parts)]
        except ImportError:  # Ending on it lets the host say what to install.
            raise
        except Exception as error:  # A runtime's errors share no base class.
            reply = [(str(error) or type(error).__name__).encode()]
        send(replies, reply)
