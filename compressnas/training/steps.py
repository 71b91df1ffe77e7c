"""One step of gradient descent. It never waits for the compute device, and a GPU replays it as one CUDA graph."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from compressnas.errors import InputError, is_out_of_memory
from compressnas.training.batches import Batches, Piece
from compressnas.training.optimiser import Optimiser

REPEATS_BEFORE_CAPTURE = 3  # Steps in a row with the same shapes.
_WAITED = "called a synchronizing CUDA operation"  # How PyTorch's warning starts.

type Loss = Callable[[Any], Tensor]  # Of a prepared piece: a mean over its samples.


def _staged(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory lets the host go on."""
    return tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor


def moved(piece: Piece, device: torch.device) -> Piece:
    tensors = {name: _staged(tensor, device).to(device, non_blocking=True) for name, tensor in piece.tensors.items()}
    return replace(piece, tensors=tensors)


class _Replay:
    """Runs a step, and records it as a CUDA graph once its shapes repeat, unless it reads from the GPU on the way."""

    def __init__(self, step: Callable[[Sequence[Piece]], None], device: torch.device) -> None:
        self._step = step
        self._device = device
        self._shapes: object = None
        self._repeats = 0
        self._inputs: list[Piece] = []
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, pieces: Sequence[Piece]) -> None:
        shapes = [(piece.count, [tensor.shape for tensor in piece.tensors.values()]) for piece in pieces]
        if self.graph is not None and shapes == self._shapes:
            for recorded, piece in zip(self._inputs, pieces, strict=True):
                for name, tensor in piece.tensors.items():
                    recorded.tensors[name].copy_(_staged(tensor, self._device), non_blocking=True)
            self.graph.replay()
            return
        pieces = [moved(piece, self._device) for piece in pieces]
        if self.graph is None and self._repeats < REPEATS_BEFORE_CAPTURE:
            self._repeats = self._repeats + 1 if shapes == self._shapes else 1
            self._shapes = shapes
            if self._repeats == REPEATS_BEFORE_CAPTURE:
                self._step_and_record(pieces)
                return
        self._step(pieces)

    def _step_and_record(self, pieces: list[Piece]) -> None:
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._step(pieces)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any(str(warning.message).startswith(_WAITED) for warning in caught):
            return
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream(self._device)
        # The user's model decides which kernels run, and some cannot be recorded. Recording changes no tensor.
        with suppress(RuntimeError):
            with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
                self._step(pieces)
            self.graph = graph
            self._inputs = pieces


class Stepper:
    """Takes steps with one optimiser, in smaller pieces whenever memory runs out."""

    def __init__(
        self, network: nn.Module, loss: Loss, batches: Batches, optimiser: Optimiser, max_gradient_norm: float | None
    ) -> None:
        self.optimiser = optimiser
        self._loss = loss
        self._batches = batches
        self._max_gradient_norm = max_gradient_norm
        self._weights = list(network.parameters())
        self._device = self._weights[0].device if self._weights else torch.device("cpu")
        self._total = torch.zeros((), device=self._device)  # Of the losses and the gradients' norms so far.
        self._replay = _Replay(self._descend, self._device)

    @property
    def finite(self) -> bool:
        """Whether every step so far was. Asking waits for the device."""
        return bool(self._total.isfinite())

    @property
    def replaying(self) -> bool:
        return self._replay.graph is not None

    @torch.no_grad()
    def prepared(self, piece: Piece) -> Any:
        if piece.prepared is not None:
            return piece.prepared
        return self._batches.prepare(moved(piece, self._device).tensors)

    def _descend(self, pieces: Sequence[Piece]) -> None:
        try:
            for piece in pieces:
                loss = self._loss(self.prepared(piece)) * (piece.count / self._batches.size)
                if loss.requires_grad:
                    loss.backward()
                self._total += loss.detach()
            if self._max_gradient_norm is not None:
                self._total += nn.utils.clip_grad_norm_(self._weights, self._max_gradient_norm)
            self.optimiser.update()
        finally:  # A step that failed must leave nothing for the next.
            for weight in self._weights:
                weight.grad = None

    def step(self, rate: float) -> None:
        replayable = self.optimiser.begin(rate) and self._device.type == "cuda"
        descend = self._replay if replayable else self._descend
        while True:
            try:
                descend(self._batches.pieces())
                return
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or self._batches.size == 1:
                    raise
                if self._batches.piece_size == 1:
                    raise InputError(
                        f"There is too little memory on {self._device} to train on even one sample at a time; "
                        "free some, or give another --device."
                    ) from error
            self._batches.piece_size //= 2
            self._replay = _Replay(self._descend, self._device)
            descend = self._descend
