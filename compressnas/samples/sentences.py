"""A file of sentences, one a line, as the tokens that a tokenizer.json makes of them."""

from pathlib import Path
from typing import Any

import numpy as np

from compressnas.errors import InputError, first_line
from compressnas.graph.interface import Input
from compressnas.samples.reading import Reading, extra_package
from compressnas.samples.sources import Arrays
from compressnas.samples.text import read_text

MAX_SENTENCES = 100_000
USUAL_MAX_TOKENS = 512
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")


class Sentences(Arrays):
    """Tokens, masks, segments and positions, for whichever of them the model's inputs are named after."""

    def __init__(self, path: Path, tokenizer: Path, reading: Reading) -> None:
        lines = list(filter(None, map(str.strip, read_text(path).splitlines())))
        roles = {spec.name: _role(spec) for spec in reading.inputs}
        holders = [spec for spec in reading.inputs if roles[spec.name] == "ids"]
        if len(holders) != 1 or holders[0].dtype.kind not in "iu" or len(reading.sample_dims(holders[0])) != 1:
            raise InputError(
                f"The inputs {reading.interface.describe()} are not one row of tokens and its masks; "
                "pass the samples as an .npz file."
            )
        encodings = _encoded(lines[:MAX_SENTENCES], tokenizer, reading.sample_dims(holders[0])[0])
        super().__init__(
            {spec.name: [_row(encoding, roles[spec.name], spec) for encoding in encodings] for spec in reading.inputs}
        )
        self.metadata = {"sentences": lines[:MAX_SENTENCES]}
        self.notes = []
        if len(lines) > MAX_SENTENCES:
            self.notes.append(f"Only the first {MAX_SENTENCES:,} lines of {path} are read.")
        if all("\t" in line for line in lines):
            self.notes.append(f"The lines of {path} have tabs; each is read whole, and no column is used as labels.")


def _role(spec: Input) -> str:
    roles = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions"}
    return next((role for word, role in roles.items() if word in spec.name.lower()), "ids")


def _row(encoding: Any, role: str, spec: Input) -> np.ndarray:
    row = np.arange(len(encoding)) if role == "positions" else np.array(getattr(encoding, role), np.int64)
    return row.astype(spec.dtype) if spec.dtype.kind == "f" else row


def _encoded(lines: list[str], path: Path, length: int | None) -> list[Any]:
    """Padded and cut to `length`, or else as the tokenizer's file says."""
    tokenizers = extra_package("tokenizers", "text")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(path / "tokenizer.json" if path.is_dir() else path)
        compiled = tokenizer.compile()
        truncation = tokenizer.truncation or tokenizers.Truncation(USUAL_MAX_TOKENS)
        padding = tokenizer.padding
        if length:
            known = (compiled.token_to_id(token) for token in _PAD_TOKENS)
            pad_id = padding.pad_id if padding else next((number for number in known if number is not None), 0)
            padding = tokenizers.Padding(padding.direction if padding else "right", pad_id, length=length)
            truncation = tokenizers.Truncation(length, direction=truncation.direction)
        return [compiled.encode(line, padding=padding, truncation=truncation) for line in lines]
    except Exception as error:  # The library raises plain exceptions.
        raise InputError(
            f"Cannot use {path} as a tokenizer ({first_line(error)}); give the model's tokenizer.json."
        ) from error
