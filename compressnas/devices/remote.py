"""ONNX Runtime sessions on another device, held by `agent.py` or `runner.c` at the far end of a pipe."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from compressnas.devices import agent
from compressnas.devices.board import Board
from compressnas.devices.native import push_runner
from compressnas.graph.runtime import Feed

STORED_MODELS = 4  # The original and the reference come again and again, and the link may be slow.


class RemoteSessions:
    def __init__(self, board: Board) -> None:
        self._transport, target = board.transport, board.transport.target
        if target.transport == "adb":
            command = push_runner(board)
        else:
            self._transport.put("agent.py", Path(agent.__file__).read_bytes())
            home = '"$HOME"/' if target.python.startswith("~/") else ""
            command = f"{home}{shlex.quote(target.python.removeprefix('~/'))} agent.py"
        self._process = self._transport.start(f"export TMPDIR=$PWD; {board.pinning}{command}")
        self._thread = ThreadPoolExecutor(1)  # Ctrl-C must not leave half a message in the pipe.
        self._stored: dict[bytes, int] = {}
        self.version = self._call("start", [target.threads], target.provider.encode())[0].decode()

    def _call(self, method: str, numbers: list[int], *parts: bytes, seconds: float = 0) -> list[bytes]:
        def exchange() -> list[bytes]:
            with self._process.within(seconds + self._transport.transfer_seconds(sum(map(len, parts)))):
                agent.send(self._process.input, [method.encode(), agent.packed(numbers), *parts])
                return agent.receive(self._process.output)

        error, *reply = self._thread.submit(exchange).result()
        if error:
            raise RuntimeError(error.decode(errors="replace"))
        return reply

    def open(self, slot: int, model: bytes, profiled: bool) -> None:
        place = self._stored.pop(model, None)
        if place is None:
            if len(self._stored) == STORED_MODELS:
                del self._stored[next(iter(self._stored))]
            place = min(set(range(STORED_MODELS)) - set(self._stored.values()))
            self._call("store", [place], model)
        self._stored[model] = place
        self._call("open", [slot, place, profiled])

    def run(self, slot: int, feed: Feed) -> list[np.ndarray]:
        parts = (part for name, array in feed.items() for part in (name.encode(), *agent.tensor_parts(array)))
        reply = self._call("run", [slot], *parts)
        return list(map(agent.tensor_of, reply[0::2], reply[1::2]))

    def rounds(self, slots: list[int], seconds: float) -> np.ndarray:
        return np.array(agent.unpacked(self._call("rounds", [int(seconds * 1e9), *slots], seconds=seconds)[0]))

    def end_profile(self, slot: int) -> bytes:
        return self._call("end_profile", [slot])[0]

    def close(self, slot: int) -> None:
        self._call("close", [slot])
