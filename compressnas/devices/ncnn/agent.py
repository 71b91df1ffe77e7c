"""ncnn's slots. Like the agent that they extend, they also run on a board that has only NumPy and the runtime.

A model arrives as a zip file of `model.param`, `model.bin` and `interface.json`, which names each input's and output's
blob and batch axis.
"""

import io
import json
import tempfile
import time
import zipfile
from functools import partial
from typing import Any

import numpy as np

from compressnas.devices.agent import Slots

PROFILED_RUNS = 5
_PACKED = 1  # The kind of extraction that leaves a blob in ncnn's own layout.


def fingerprint(array: np.ndarray) -> list[float]:
    """A few numbers that tell a tensor from the others of a run, whatever its layout."""
    values = np.nan_to_num(array.astype(np.float64))
    return [values.size, float(values.sum()), float(np.abs(values).sum())]


class NcnnSlots(Slots):
    """The slots of ncnn, each a network and its interface."""

    def __init__(self, threads: int, provider: str) -> None:
        import ncnn  # A host that only converts lacks it.

        super().__init__(threads, provider)
        self._runtime = ncnn
        self._inputs: dict[int, dict[str, Any]] = {}
        self.version = ncnn.__version__

    def open(self, slot: int, model: bytes, profiled: bool) -> None:
        self.close(slot)
        network = self._runtime.Net()
        network.opt.num_threads = self._threads
        network.opt.openmp_blocktime = 0  # Idle threads would otherwise spin through the next model's turn.
        for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute"):
            setattr(network.opt, f"use_{option}", False)
        with zipfile.ZipFile(io.BytesIO(model)) as archive, tempfile.TemporaryDirectory() as folder:
            archive.extractall(folder)
            if network.load_param(f"{folder}/model.param") or network.load_model(f"{folder}/model.bin"):
                raise RuntimeError("ncnn does not take what pnnx wrote; install the same release of both")
            self._models[slot] = network, json.loads(archive.read("interface.json"))

    def _extractor(self, slot: int) -> Any:
        extractor = self._models[slot][0].create_extractor()
        for blob, content in self._inputs[slot].items():
            extractor.input(blob, content)
        return extractor

    def _extract(self, extractor: Any, blob: str, kind: int = 0) -> Any:
        content = self._runtime.Mat()
        if extractor.extract(blob, content, kind):
            raise RuntimeError("ncnn failed on inputs of these sizes")
        return content

    def _infer(self, slot: int) -> list[Any]:
        extractor = self._extractor(slot)
        return [self._extract(extractor, blob) for blob, _ in self._models[slot][1]["outputs"].values()]

    def run(self, slot: int, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        _, interface = self._models[slot]
        self._inputs[slot] = {}
        for name, (blob, batch_axis) in interface["inputs"].items():
            array = np.ascontiguousarray(feed[name], np.int32 if feed[name].dtype.kind == "i" else np.float32)
            self._inputs[slot][blob] = self._runtime.Mat(array, batch_index=batch_axis).clone()
        self._repeats[slot] = partial(self._infer, slot)
        outputs = zip(self._infer(slot), interface["outputs"].values(), strict=True)
        return [np.array(content.numpy(batch_index=batch_axis)) for content, (_, batch_axis) in outputs]

    def end_profile(self, slot: int) -> bytes:
        """Its wheels have no profiler. Asking for each layer's output in turn runs just that layer."""
        network, _ = self._models[slot]
        names = [blob.name for blob in network.blobs()]
        blobs = [names[layer.tops[0]] for layer in network.layers() if layer.type not in ("Input", "Split")]
        seconds = np.zeros((PROFILED_RUNS, len(blobs)))
        for run in range(PROFILED_RUNS):
            extractor = self._extractor(slot)
            extractor.set_light_mode(False)
            for index, blob in enumerate(blobs):
                start = time.perf_counter()
                self._extract(extractor, blob, _PACKED)
                seconds[run, index] = time.perf_counter() - start
        contents = [self._extract(extractor, blob) for blob in blobs]
        fingerprints = [fingerprint(content.numpy(batch_index=0)) for content in contents]
        return json.dumps(list(zip(np.median(seconds, axis=0), fingerprints, strict=True))).encode()

    def close(self, slot: int) -> None:
        self._inputs.pop(slot, None)
        super().close(slot)
