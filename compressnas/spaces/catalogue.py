"""The spaces by name, and users' own."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from compressnas.errors import InputError, first_line
from compressnas.files import imported
from compressnas.spaces.chain import Chain
from compressnas.spaces.darts import Darts
from compressnas.spaces.family import Family
from compressnas.spaces.macro import Macro
from compressnas.spaces.nb101 import Nb101
from compressnas.spaces.nb201 import Nb201
from compressnas.spaces.rnn_cell import RnnCell
from compressnas.spaces.widths import NETWORKS, Widths

SPACES: dict[str, Callable[[], Family]] = {"nb201": Nb201, "darts": Darts, "chain": Chain, "macro": Macro}
SPACES |= {"rnn-cell": RnnCell, "nb101": Nb101}

type Numbers = str | int | Sequence[int] | None


def _numbers(given: Numbers, option: str) -> list[int]:
    text = str(given if isinstance(given, str | int | None) else list(map(int, given)))
    words = re.split(r"[\s,]+", text.strip("[]() "))
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise InputError(f"The space 'widths' needs {option}, as in 8,16,64.")
    return list(map(int, words))


def _named(name: Any, known: dict[str, Any], what: str) -> Any:
    if not isinstance(name, str):
        return name
    if (plain := name.strip().lower().replace("_", "-")) in known:
        return known[plain]
    if ":" not in name:
        raise InputError(f"There is no {what} '{name}'; give {', '.join(known)} or package.module:name.")
    try:
        return imported(name)
    except Exception as error:  # The user's module may raise anything.
        raise InputError(f"Cannot load {name} ({first_line(error)}); check it.") from error


def open_space(space: Any, network: Any, least: Numbers, most: Numbers, steps: Numbers) -> Family:
    found = _named(space, SPACES | {"widths": Widths}, "space")
    if found is Widths:
        if network is None:
            raise InputError(f"The space 'widths' needs --network: {', '.join(NETWORKS)} or package.module:function.")
        bounds = _numbers(least, "--min-widths"), _numbers(most, "--max-widths")
        return Widths(
            _named(network, NETWORKS, "network"), *bounds, None if steps is None else _numbers(steps, "--width-steps")
        )
    if any(option is not None for option in (network, least, most, steps)):
        raise InputError("--network and the widths are for --space widths; leave them out.")
    family = found if isinstance(found, Family) or not callable(found) else found()
    if not isinstance(family, Family):
        raise InputError(f"{space} is a {type(family).__name__}; a space is a `compressnas.Choices` or `Widths`.")
    return family
