"""Target descriptions: a name from `targets/`, or a TOML file."""

import os
import tomllib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from compressnas.devices.base import Device
from compressnas.devices.local import LocalCpu
from compressnas.errors import InputError, first_line
from compressnas.files import shipped_folder


class Target(BaseModel):
    model_config = ConfigDict(extra="forbid")

    description: str = ""
    transport: Literal["local"] = "local"
    runtime: Literal["onnxruntime"] = "onnxruntime"
    threads: PositiveInt = 1


def describe_invalid(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".lstrip(": ")


def open_device(target: str | os.PathLike[str], threads: int | None = None) -> Device:
    shipped = {path.stem: path for path in shipped_folder("targets").glob("*.toml")}
    path = shipped.get(str(target), Path(target))
    if not path.is_file():
        raise InputError(f"There is no target '{target}'; give {', '.join(sorted(shipped))} or a .toml file.")
    if threads is not None and threads < 1:
        raise InputError(f"--threads is {threads}; give 1 or more.")
    try:
        described = Target(**tomllib.loads(path.read_text("utf-8-sig")))
    except ValueError as error:
        cause = describe_invalid(error) if isinstance(error, ValidationError) else first_line(error)
        raise InputError(f"{path} is not a target description ({cause}); correct it.") from error
    return LocalCpu(threads or described.threads)
