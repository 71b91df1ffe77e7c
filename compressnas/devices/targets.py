"""Target descriptions: a name from `targets/`, a TOML file, or an ssh:// or adb:// address."""

import os
import tomllib
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from compressnas.devices.catalogue import RUNTIMES
from compressnas.errors import InputError, first_line
from compressnas.files import read_small, shipped_folder

type TargetName = str | os.PathLike[str]
MAX_TARGET_BYTES = 100_000


class Target(BaseModel):
    """How to reach a device, and which runtime to use there with which settings."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    description: str = ""
    transport: Literal["local", "ssh", "adb"] = "local"
    host: str = Field("", pattern=r"^([^-\s\x00][^\x00]*)?$")  # With a leading dash, ssh would read an option.
    port: int | None = Field(None, gt=0, lt=65536)
    ssh_config: str | None = None
    serial: str = ""

    runtime: str = "onnxruntime"
    threads: int = Field(1, gt=0, le=1024)
    cores: Literal["all", "big", "little"] = "all"
    precisions: list[Literal["int8", "fp16"]] | None = None
    provider: str = "CPUExecutionProvider"
    python: str = "python3"
    ort_library: str | None = None
    trtexec: str | None = None
    workspace_mb: PositiveInt = 1024
    min_shapes: dict[str, list[PositiveInt]] = {}
    max_shapes: dict[str, list[PositiveInt]] = {}
    checked_samples: int = Field(128, ge=2)

    timeout_s: PositiveFloat = Field(120, le=1e6)
    build_timeout_s: PositiveFloat = Field(3600, le=1e6)
    cooling_timeout_s: NonNegativeFloat = 300

    @field_validator("runtime")
    @classmethod
    def _catalogued(cls, runtime: str) -> str:
        if runtime not in RUNTIMES:
            raise ValueError(f"it should be one of {', '.join(RUNTIMES)}")
        return runtime

    @property
    def uses_our_python(self) -> bool:
        """Whether the runtime is a package of this Python, and no program of the target's."""
        return self.transport == "local" and not self.trtexec

    def precisions_or(self, usual: tuple[str, ...]) -> tuple[str, ...]:
        return usual if self.precisions is None else tuple(self.precisions)


def describe_invalid(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".lstrip(": ")


def shipped_targets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder("targets").glob("*.toml"))}


def _described(name: str) -> dict[str, Any]:
    shipped = shipped_targets()
    path = shipped.get(name, Path(name).expanduser())
    if not path.is_file():
        raise InputError(
            f"There is no target '{name}'; give {', '.join(shipped)}, a .toml file, ssh://user@host or adb://SERIAL."
        )
    return tomllib.loads(read_small(path, MAX_TARGET_BYTES).decode("utf-8-sig"))


def _addressed(address: str) -> dict[str, Any]:
    """SCHEME://PLACE/NAME?KEY=VALUE: the shipped description NAME, at that place, with some keys changed."""
    parts = urlsplit(address)
    fields = _described(name) if (name := parts.path.strip("/")) else {}
    if parts.scheme == "adb":
        fields = {"cores": "big"} | fields | {"serial": unquote(parts.netloc)}
    else:
        user, at, place = parts.netloc.rpartition("@")
        host = place.rpartition(":")[0] if parts.port else place
        fields |= {"host": unquote(user) + at + host.strip("[]"), "port": parts.port}
    changes: dict[str, Any] = dict(parse_qsl(parts.query, strict_parsing=True))
    if "precisions" in changes:
        changes["precisions"] = changes["precisions"].split(",")
    return fields | changes | {"transport": parts.scheme}


def read_target(target: TargetName, threads: int | None = None, ort_library: TargetName | None = None) -> Target:
    name = os.fspath(target).strip()
    if threads is not None and threads < 1:
        raise InputError(f"--threads is {threads}; give 1 or more.")
    if name.lower().startswith("ssh://") and ":" in name[6:].partition("/")[0].rpartition("@")[0]:
        raise InputError("The target's address holds a password; leave it out, and ssh will use a key or ask.")
    given = {"threads": threads, "ort_library": ort_library and os.fspath(ort_library)}
    try:
        fields = _addressed(name) if name.lower().startswith(("ssh://", "adb://")) else _described(name)
        return Target.model_validate(fields | {key: value for key, value in given.items() if value})
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        cause = describe_invalid(error) if isinstance(error, ValidationError) else first_line(error)
        raise InputError(f"{name} is not a target description ({cause}); correct it.") from error
