"""A text file as samples for a language model: windows of characters, each labelled with those that follow."""

from pathlib import Path

import numpy as np

from compressnas.errors import InputError, first_line
from compressnas.files import read_small
from compressnas.samples.reading import Reading
from compressnas.samples.sources import LABELS, UNNAMED, Arrays

WINDOW = 64
MAX_TEXT_BYTES = 200_000_000


def read_text(path: Path) -> str:
    try:
        return read_small(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 ({first_line(error)}); save it so.") from error


class Text(Arrays):
    """Windows of a text in which any run of white space is one space. A token is a place in the vocabulary."""

    def __init__(self, path: Path, vocabulary: str | None = None) -> None:
        text = " ".join(read_text(path).split())
        self.vocabulary = vocabulary or "".join(sorted(set(text)))
        self.metadata = {"vocabulary": self.vocabulary}
        if unknown := set(text) - set(self.vocabulary):
            raise InputError(f"{path} has {min(unknown)!r}, which the model's vocabulary lacks; remove it.")
        coded = text.translate({ord(char): token for token, char in enumerate(self.vocabulary)})
        tokens = np.frombuffer(coded.encode("utf-32-le", "surrogatepass"), np.int32)
        end = max(len(tokens) - 1, 0) // WINDOW * WINDOW
        super().__init__(
            {UNNAMED.format(0): tokens[:end].reshape(-1, WINDOW), LABELS: tokens[1 : end + 1].reshape(-1, WINDOW)}
        )


def open_characters(path: Path, reading: Reading) -> Text:
    if all(spec.dtype.kind == "f" for spec in reading.inputs):
        raise InputError(
            f"{path} holds text, but the inputs {reading.interface.describe()} take no tokens; "
            "if it lists files, give their folder."
        )
    if len(reading.inputs) > 1:
        raise InputError(
            f"{path} holds text, but the inputs {reading.interface.describe()} are not one row of characters; "
            "for sentences, add --tokenizer with the model's tokenizer.json."
        )
    return Text(path, reading.metadata.get("vocabulary"))
