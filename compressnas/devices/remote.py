"""A runtime's slots at the far end of a pipe, where `agent.py` or `runner.c` holds them."""

import inspect
import io
import shlex
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

import numpy as np

from compressnas.devices import agent
from compressnas.devices.board import Board
from compressnas.devices.native import push_runner
from compressnas.graph.runtime import Feed

STORED_MODELS = 4  # The original and the reference come again and again, and the link may be slow.


def _packed_agent(slots: type[agent.Slots]) -> bytes:
    """A zip file that Python runs, with the agent and the module of the slots in packages that are otherwise empty."""
    sources = {"__main__.py": f"from {agent.__name__} import serve\nfrom {slots.__module__} import {slots.__name__}\n"}
    sources["__main__.py"] += f"serve({slots.__name__})\n"
    for module in (agent, sys.modules[slots.__module__]):
        path = PurePosixPath(*module.__name__.split("."))
        sources |= {f"{package}/__init__.py": "" for package in path.parents[:-1]}
        sources[f"{path}.py"] = inspect.getsource(module)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, source in sources.items():
            archive.writestr(name, source)
    return content.getvalue()


class RemoteSessions:
    """Stands for the slots at the far end, and passes each call to them."""

    def __init__(self, board: Board, slots: type[agent.Slots]) -> None:
        self._transport = board.transport
        target = board.transport.target
        if target.transport == "adb":
            command = push_runner(board)
        else:
            self._transport.put("agent.zip", _packed_agent(slots))
            python = sys.executable if target.transport == "local" else target.python
            home = '"$HOME"/' if python.startswith("~/") else ""
            command = f"{home}{shlex.quote(python.removeprefix('~/'))} agent.zip"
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
        return list(map(agent.tensor_of, reply[0::2], reply[1::2], strict=True))

    def rounds(self, slots: list[int], seconds: float) -> np.ndarray:
        return np.array(agent.unpacked(self._call("rounds", [int(seconds * 1e9), *slots], seconds=seconds)[0]))

    def end_profile(self, slot: int) -> bytes:
        return self._call("end_profile", [slot])[0]

    def save(self, slot: int) -> dict[str, bytes]:
        reply = self._call("save", [slot])
        return {name.decode(): content for name, content in zip(reply[0::2], reply[1::2], strict=True)}

    def close(self, slot: int) -> None:
        self._call("close", [slot])
