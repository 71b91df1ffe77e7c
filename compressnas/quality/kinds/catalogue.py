"""Every kind of output by name, and the choice of one for each output of a model."""

from collections.abc import Mapping
from dataclasses import replace

from compressnas.errors import InputError
from compressnas.quality.kinds.base import OutputKind
from compressnas.quality.kinds.boxes import Boxes
from compressnas.quality.kinds.classes import Classes
from compressnas.quality.kinds.ctc import Ctc
from compressnas.quality.kinds.dense import Dense
from compressnas.quality.kinds.embedding import Embedding
from compressnas.quality.kinds.regression import Regression
from compressnas.quality.kinds.state import State
from compressnas.quality.outputs import Context

# The first that recognises an output has it. Between them, the last two take anything.
KINDS: dict[str, type[OutputKind]] = {
    kind.name: kind for kind in (State, Boxes, Dense, Ctc, Embedding, Classes, Regression)
}


def decide_kinds(context: Context, stated: Mapping[str, str]) -> dict[str, OutputKind]:
    """`stated` has the kinds that the user or the model's metadata gave. The others are detected."""
    decided: dict[str, OutputKind] = {}
    for name, kind in stated.items():
        if kind not in KINDS:
            raise InputError(f"There is no output kind '{kind}'; choose among {', '.join(KINDS)}.")
        if name not in context.outputs:
            raise InputError(f"--outputs names '{name}', but the outputs are {', '.join(context.outputs)}.")
    for kind_name, candidate in KINDS.items():
        # A kind may take several outputs together, but none that is stated to be something else.
        for name, output in context.outputs.items():
            free = {
                other: seen
                for other, seen in context.outputs.items()
                if other not in decided and stated.get(other, kind_name) == kind_name
            }
            if name in free and (found := candidate.detect(output, replace(context, outputs=free), name in stated)):
                decided |= dict.fromkeys(found.outputs, found)
    if unread := [name for name in context.outputs if name not in decided]:
        shape = list(context.outputs[unread[0]].shape)
        raise InputError(f"'{unread[0]}' of shape {shape} cannot be read as {stated[unread[0]]}; correct --outputs.")
    return {name: decided[name] for name in context.outputs}
