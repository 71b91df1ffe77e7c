"""PyTorch models enter by export."""

import io
import json
import logging
import warnings
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from compressnas.errors import InputError, first_line
from compressnas.execution.module import GraphModule
from compressnas.files import imported
from compressnas.graph.interface import Shapes
from compressnas.samples.labels import without_labels
from compressnas.samples.preprocess import Preprocess
from compressnas.samples.sources import Sample

OPSET = 18


@dataclass(frozen=True)
class TorchModel:
    """A torch model is a module to export, with the preprocessing that its publisher gives."""

    module: Any  # An nn.Module or an ExportedProgram.
    preprocess: Preprocess | None = None


def _from_timm_config(module: nn.Module) -> Preprocess | None:
    config = getattr(module, "pretrained_cfg", None)
    if not isinstance(config, dict) or "mean" not in config:
        return None
    return Preprocess(
        size=tuple(config["input_size"][1:]),
        crop=None if config.get("crop_mode") == "squash" else config.get("crop_pct", 0.875),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        interpolation=config.get("interpolation", "bilinear"),
    )


def _timm(name: str) -> TorchModel:
    try:
        import timm
    except ImportError as error:
        raise InputError("timm is not installed; install compressnas with its `timm` extra.") from error
    return open_torch(timm.create_model(name, pretrained=True))


def _torchvision(name: str) -> TorchModel:
    from torchvision import models

    weights = models.get_model_weights(name)["DEFAULT"]
    module = models.get_model(name, weights=weights, progress=False)
    steps = weights.transforms()
    if not hasattr(steps, "crop_size") or len(steps.crop_size) != 1:
        return TorchModel(module)
    (side,) = steps.crop_size
    (resized,) = steps.resize_size
    mean = tuple(steps.mean)
    std = tuple(steps.std)
    method = steps.interpolation.value
    return TorchModel(module, Preprocess((side, side), side / resized, mean=mean, std=std, interpolation=method))


_ZOOS = {"timm": _timm, "torchvision": _torchvision}


def _factory(package: str, name: str) -> TorchModel:
    made = imported(f"{package}:{name}")
    made = made if isinstance(made, nn.Module) else made()
    if not isinstance(made, nn.Module):
        raise InputError(f"{package}:{name} gave a {type(made).__name__}; it must return an nn.Module.")
    return open_torch(made)


def _program(path: Path) -> TorchModel:
    """torch.export.load unpickles some parts of an archive, so one that has such parts is refused."""
    with zipfile.ZipFile(path) as archive, io.BytesIO() as checked:
        with zipfile.ZipFile(checked, "w") as copy:
            for name in archive.namelist():
                content = archive.read(name)
                part = name.partition("/")[2]
                if part.startswith("data/sample_inputs/"):
                    torch.load(io.BytesIO(content), weights_only=True)
                elif part.startswith(("data/weights/", "data/constants/")) and part.endswith("_config.json"):
                    if any(entry["use_pickle"] for entry in json.loads(content)["config"].values()):
                        raise InputError(f"{path} holds pickled objects, which are never run; pass the model as ONNX.")
                elif part.endswith(".pt") or "aotinductor" in part or not part:
                    raise InputError(f"{path} holds pickles or compiled code, which are never run; pass it as ONNX.")
                copy.writestr(name, content)
        checked.seek(0)
        return TorchModel(torch.export.load(checked))


def open_torch(model: Any) -> TorchModel:
    if isinstance(model, nn.Module | torch.export.ExportedProgram):
        return TorchModel(model, _from_timm_config(model))  # type: ignore[arg-type]
    if not isinstance(model, str | Path):
        raise InputError(f"A model cannot be a {type(model).__name__}; pass a path, a zoo name or an nn.Module.")
    source, _, name = str(model).partition(":")
    try:
        if isinstance(model, Path):
            return _program(model)
        return _ZOOS[source](name) if source in _ZOOS else _factory(source, name)
    except InputError:
        raise
    except Exception as error:  # Hubs and users' factories raise anything.
        fix = "check the name, and that its weights can be downloaded" if source in _ZOOS else "check it"
        raise InputError(f"Cannot load {model} ({first_line(error)}); {fix}.") from error


def input_count(model: TorchModel) -> int:
    if isinstance(model.module, GraphModule):
        return len(model.module.input_names)
    if not isinstance(model.module, nn.Module):
        return len(model.module.graph_signature.user_inputs)
    parameters = signature(model.module.forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    return max(len(required), 1)


def _example(model: TorchModel, sample: Sample | None, shapes: Shapes, preprocess: Preprocess | None) -> Sample:
    """One sample for each input, by the name that it will have."""
    if sample is not None:
        inputs = without_labels(sample, input_count(model))
        order = list(signature(model.module.forward).parameters)
        return dict(sorted(inputs.items(), key=lambda item: order.index(item[0]) if item[0] in order else len(order)))
    if shapes:
        return {name or "#0": np.zeros(shape[1:], np.float32) for name, shape in shapes.items()}
    if preprocess is None or not all(preprocess.size):
        raise InputError("The model does not say what shape it takes; add --shape, as in --shape 1x3x224x224.")
    return {"#0": np.zeros((3, *filter(None, preprocess.size)), np.float32)}


def export(
    model: TorchModel, samples: list[Sample], shapes: Shapes, preprocess: Preprocess | None, quick: bool = False
) -> bytes:
    """The batch axis is dynamic, and so is any axis on which the samples differ. Tracing is the `quick` way."""
    module = model.module
    if isinstance(module, GraphModule):
        return module.to_onnx()
    if not isinstance(module, nn.Module):
        return _exported(lambda: torch.onnx.export(module, opset_version=OPSET, verbose=False))
    example = _example(model, samples[0] if samples else None, shapes, preprocess)
    names = [name.replace("#0", "input").replace("#", "input") for name in example]
    axes = [
        {0: "batch"}
        | {a + 1: f"size{a + 1}" for a in range(x.ndim) if any(s[key].shape[a] != x.shape[a] for s in samples)}
        for key, x in example.items()
    ]
    like = next(module.parameters(), torch.zeros(()))
    inputs = [torch.as_tensor(np.stack([array] * 2), device=like.device) for array in example.values()]
    arguments = tuple(x.to(like.dtype) if x.is_floating_point() else x for x in inputs)

    def modern() -> Any:
        return torch.onnx.export(
            module, arguments, input_names=names, dynamic_shapes=tuple(axes), opset_version=OPSET, verbose=False
        )

    def traced() -> io.BytesIO:
        file: Any = io.BytesIO()
        dynamic = dict(zip(names, axes, strict=True))
        torch.onnx.export(
            module, arguments, file, input_names=names, dynamic_axes=dynamic, opset_version=OPSET, dynamo=False
        )
        return file

    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        # The default exporter unrolls recurrent layers or fixes their length.
        if any(isinstance(part, nn.RNNBase) for part in modes):
            return _exported(traced)
        return _exported(traced, modern) if quick else _exported(modern, traced)
    finally:
        for part, training in modes.items():
            part.training = training


def _exported(*attempts: Any) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    for attempt in attempts:
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                redirect_stdout(io.StringIO()),
                redirect_stderr(io.StringIO()),
            ):
                result = attempt()
            proto = onnx.load_from_string(result.getvalue()) if isinstance(result, io.BytesIO) else result.model_proto
            return proto.SerializeToString()
        except Exception as error:  # The model's own forward runs here.
            failure = error
    raise InputError(
        f"PyTorch cannot export the model on such inputs ({first_line(failure)}); check them, or pass ONNX."
    )
