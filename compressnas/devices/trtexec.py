"""A board's own `trtexec`, from TensorRT 8.2 to 11. It stops at any flag that its version does not know."""

import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from math import prod
from pathlib import Path

import numpy as np
import onnx

from compressnas.devices.dialect import Version
from compressnas.devices.tensorrt import Build
from compressnas.devices.transport import Transport, tracked
from compressnas.errors import ModelRefused, TargetError
from compressnas.files import write_whole
from compressnas.graph.runtime import Feed

OLDEST = (8, 2)
WARM_UP_MS = 200
_OUTPUT = re.compile(r'"name" : "(.*)"\s*, "dimensions" : "(.*)"\s*, "values" : \[')
_SMALLEST = '<ir_version: 7, opset_import: ["": 13]> smallest (float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }'


def parse_version(log: str) -> Version:
    """Before 10 the banner has v8201 for 8.2.1; since then, v100300 for 10.3.0."""
    match = re.search(r"\[TensorRT v(?:(\d)(\d)(\d\d)|(\d\d)(\d\d)(\d\d))\]", log)
    if match is None:
        raise TargetError(f"trtexec does not say its version ({log.strip()[-200:]}); it must be 8.2 or later.")
    return tuple(int(part) for part in match.groups() if part is not None)


def parse_gpu(log: str) -> tuple[str, Version]:
    name, capability = (re.search(rf"{key}: *(.+)", log) for key in ("Selected Device", "Compute Capability"))
    if name is None or capability is None:
        raise TargetError("trtexec names no GPU; check that the user may use it.")
    return name[1].strip(), tuple(map(int, capability[1].split(".")))


def parse_times(text: str, warm_up_ms: float) -> np.ndarray:
    """Copies to and from the GPU count. Through 8.4 the file has the warm-up runs too."""
    return np.array([row["latencyMs"] for row in json.loads(text) if row["startComputeMs"] >= warm_up_ms])


def parse_layers(text: str) -> list[tuple[str, float]]:
    """Not by a JSON parser, because names are not escaped."""
    return [(name, float(ms)) for name, ms in re.findall(r'"name" : "(.*)", "timeMs".*"averageMs" : ([^, ]+)', text)]


def parse_outputs(text: str, as_bytes: Collection[str] = ()) -> dict[str, np.ndarray]:
    """The elements of the outputs named in `as_bytes` may be written as one raw character each."""
    outputs = {}
    position = 0
    while header := _OUTPUT.search(text, position):
        name = header[1].encode("latin-1").decode(errors="replace")
        shape = [int(size) for size in re.findall(r"\d+", header[2])]
        count = prod(shape)
        raw = re.compile(rf" .(?:, .){{{count - 1}}} \]", re.DOTALL) if name in as_bytes and count else None
        if raw and (characters := raw.match(text, header.end())):
            position = characters.end()
            values = np.frombuffer(characters[0][1:-2:3].encode("latin-1"), np.uint8)
        else:
            position = text.index("]", header.end())
            values = np.array(text[header.end() : position].replace(",", " ").split(), float)
        outputs[name] = values.reshape(shape)
    return outputs


def _named(values: Mapping[str, object]) -> str:
    if odd := next((name for name in values if re.search("[,']", name)), None):
        raise TargetError(f"trtexec cannot name the input '{odd}'; rename it without commas and quotes.")
    return ",".join(f"{name}:{value}" for name, value in values.items())


def _shapes(flag: str, shapes: Mapping[str, Sequence[int]]) -> list[str]:
    written = {name: "x".join(map(str, shape)) for name, shape in shapes.items()}
    return [f"--{flag}={_named(written)}"] if shapes else []


class Trtexec:
    """Builds and runs engines with one call of the program each."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._target = transport.target
        self._program = f"PATH=$PATH:/usr/src/tensorrt/bin {shlex.quote(self._target.trtexec or 'trtexec')}"
        self.version = parse_version(transport.run(f"{self._program} --help").decode(errors="replace"))
        if self.version < OLDEST:
            raise TargetError(f"{transport.name} has TensorRT older than 8.2; install JetPack 4.6.1 or later.")
        transport.put("model.onnx", onnx.parser.parse_model(_SMALLEST).SerializeToString())
        self.gpu, self.capability = parse_gpu(self._run(["--onnx=model.onnx", self._only_build]))
        self._cache_sent = False

    @property
    def _only_build(self) -> str:
        return "--skipInference" if self.version >= (8, 6) else "--buildOnly"

    def _run(self, flags: Sequence[str], seconds: float | None = None) -> str:
        script = tracked(f"{self._program} {shlex.join(flags)} 2>&1") + "; [ $? != 137 ] || exit 137"
        log = self._transport.run(script, seconds=seconds).decode(errors="replace")
        if "&&&& PASSED" not in log:
            errors = re.findall(r"\[E\] (?:\[TRT\] )?(.+)", log) or log.strip().splitlines()[-1:]
            telling = [line for line in errors if re.search("(?i)unsupported|no importer|memory|space|assertion", line)]
            kind = ModelRefused if "Failed to parse" in log else TargetError
            raise kind(f"trtexec failed on {self._transport.name}: {'; '.join((telling or errors)[:2])[:400]}")
        return log

    def build(self, build: Build, timing_cache: Path) -> None:
        self._transport.put("model.onnx", build.model)
        if not self._cache_sent and timing_cache.exists():
            self._transport.put("timing.cache", timing_cache.read_bytes())
        self._cache_sent = True
        flags = ["--onnx=model.onnx", f"--saveEngine={build.name}", "--timingCacheFile=timing.cache", self._only_build]
        if self.version < (8, 5):  # Later versions may use all the memory by default.
            flags.append(f"--workspace={self._target.workspace_mb}")
        if build.precision == "fp16" and (10,) <= self.version < (11,):
            flags.append("--stronglyTyped")  # With --fp16, it would also lower the layers that were kept in float32.
        elif self.version < (11,):  # Since then, the graph's own types decide.
            flags += {"fp32": [], "fp16": ["--fp16"], "int8": ["--int8", "--fp16"]}[build.precision]
        for index, flag in enumerate(("minShapes", "optShapes", "maxShapes")):
            flags += _shapes(flag, {name: shapes[index] for name, shapes in build.profile.items()})
        self._run(flags, self._target.build_timeout_s)
        if cache := self._transport.run("cat timing.cache 2>/dev/null || true"):
            write_whole(timing_cache, cache)

    def _infer(self, build: Build, feed: Feed, export: str, flags: Sequence[str], seconds: float = 0) -> bytes:
        files = {name: f"input{index}" for index, name in enumerate(feed)}
        for name, array in feed.items():
            narrowed = array.dtype == np.int64 and self.version < (10,)
            self._transport.put(files[name], (array.astype(np.int32) if narrowed else array).tobytes())
        flags = [f"--loadEngine={build.name}", f"--loadInputs={_named(files)}", f"--{export}=export.json", *flags]
        flags += _shapes("shapes", {name: feed[name].shape for name in build.profile})
        # 11 changed these defaults. Either way: copies count, the wait spins, and there is no CUDA graph.
        flags += ["--includeDataTransfers", "--noCudaGraph"] if self.version >= (11,) else ["--useSpinWait"]
        self._run(flags, self._target.timeout_s + 2 * seconds)
        return self._transport.run("cat export.json && rm export.json")

    def times(self, build: Build, feed: Feed, seconds: float) -> np.ndarray:
        # Its duration is in whole seconds.
        flags = [f"--warmUp={WARM_UP_MS}", f"--duration={round(seconds)}", "--iterations=20"]
        return parse_times(self._infer(build, feed, "exportTimes", flags, seconds).decode(), WARM_UP_MS)

    def layers(self, build: Build, feed: Feed) -> list[tuple[str, float]]:
        flags = [f"--warmUp={WARM_UP_MS}", "--duration=0", "--iterations=20"]
        return parse_layers(self._infer(build, feed, "exportProfile", flags).decode(errors="replace"))

    def outputs(self, build: Build, feed: Feed) -> dict[str, np.ndarray]:
        content = self._infer(build, feed, "exportOutput", ["--warmUp=0", "--duration=0", "--iterations=1"])
        unsigned = [name for name, dtype in build.outputs.items() if dtype == np.uint8]
        return parse_outputs(content.decode("latin-1"), as_bytes=unsigned if self.version < (10, 16) else ())

    def fetch(self, build: Build) -> bytes:
        return self._transport.run(f"cat {build.name}", seconds=self._transport.transfer_seconds(len(build.model)))

    def discard(self, build: Build) -> None:
        self._transport.run(f"rm -f {build.name}")
