"""Holds decoded text against transcripts."""

import re
from collections.abc import Sequence
from unicodedata import normalize

import numpy as np

from compressnas.errors import InputError
from compressnas.quality.kinds.ctc import CHARACTER_ACCURACY, Ctc, edit_distance
from compressnas.quality.outputs import Outputs
from compressnas.quality.tasks.base import AdditiveTask, Example, Task, check_score
from compressnas.samples.annotations.transcripts import ALPHABET_FILE

LEAST_ACCURACY = 20
NO_ALPHABET = (
    "Transcripts need the model's alphabet; list its symbols in order, one on each line, in its metadata entry "
    f"'character' or in a file {ALPHABET_FILE} beside the transcripts."
)


def _characters(text: str) -> np.ndarray:
    """A no-break space or a tab is a space."""
    return np.array([*map(ord, normalize("NFC", re.sub(r"\s", " ", text.strip())))], int)


def recognition_task(kind: Ctc, examples: Sequence[Example], alphabet: Sequence[str] | None) -> Task:
    if alphabet is None:
        raise InputError(NO_ALPHABET)
    if (symbols := kind.symbols(alphabet, examples[0][0])) is None:
        count = examples[0][0][kind.outputs[0]].shape[kind.scores.axis]
        raise InputError(
            f"The alphabet has {len(alphabet)} symbols, but the model chooses among {count - 1} and a blank; "
            "give the one that it was trained with."
        )
    letters = "".join(symbol for symbol in symbols if not symbol.startswith(("<", "[")))  # Not <unk> or [PAD].
    cased = str.lower if letters.islower() else str.upper if letters.isupper() else str

    def against_label(outputs: Outputs, label: str) -> tuple[float, float]:
        truth = _characters(cased(label))
        return edit_distance(_characters("".join(symbols[at] for at in kind.text(outputs))), truth), len(truth)

    task = AdditiveTask(CHARACTER_ACCURACY, kind.outputs, against_label)
    check_score(task, examples, LEAST_ACCURACY, "the alphabet")
    return task
