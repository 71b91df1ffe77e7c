"""A text for each sample, from a table of names and texts, and the alphabet in which the model spells."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from compressnas.errors import InputError
from compressnas.samples.annotations.pairing import pair, read_lines

SUFFIXES = (".txt", ".tsv", ".csv")
ALPHABET_FILE = "alphabet.txt"
_NAME_COLUMN = re.compile(r"(file|image|img|audio|wav)?[ _]?(file)?(name|path)?|id")
_TEXT_COLUMN = re.compile(r"text|transcript(ion)?|sentence|words?|labels?|class|category|target")


def read_table(path: Path, files: Sequence[Path]) -> list[str | None]:
    """Each file's text, or None if the table does not name it."""
    rows = _rows(path)
    header = [cell.strip().lower() for cell in rows[0][1]] if rows else []
    # An id is the name only where no other column is.
    named = sorted((cell == "id", at) for at, cell in enumerate(header) if cell and _NAME_COLUMN.fullmatch(cell))
    texts = [at for at, cell in enumerate(header) if _TEXT_COLUMN.fullmatch(cell)]
    name, text, width = (named[0][1], texts[0], len(header)) if named and texts else (0, 1, 2)
    rows = rows[1:] if named and texts else rows
    for number, cells in rows:
        if len(cells) <= max(name, text) or any(cells[width:]):
            raise InputError(
                f"Line {number} of {path} has {len(cells)} field{'s' * (len(cells) > 1)}, not {width}; give a file's "
                "name, a tab and its text on each line, or a CSV file with the columns 'file' and 'text'."
            )
    places = pair(files, [cells[name] for _, cells in rows], path)
    return [None if place is None else rows[place][1][text].strip() for place in places]


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """The cells of each line that holds anything, with its number."""
    lines = read_lines(path)
    first = next(filter(str.strip, lines), "")
    if path.suffix.lower() == ".csv" or first.startswith('"') or ("\t" not in first and re.match(r"\S+\.\w+,", first)):
        delimiter = next((character for character in first if character in ",;\t|"), ",")
        reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, cells) for cells in reader]
        except csv.Error as error:
            raise InputError(f"Cannot read line {reader.line_num} of {path} ({error}); close its quotes.") from error
    else:  # Quotes are part of the text. Speech corpora have a space after the name.
        rows = [(n, line.split("\t") if "\t" in first else line.split(" ", 1)) for n, line in enumerate(lines, 1)]
    return [(number, cells) for number, cells in rows if "".join(cells).strip()]


def alphabet(metadata: Mapping[str, str], labels: Path | None) -> list[str] | None:
    """The model's symbols in order, from its metadata or from a file that lies with the labels."""
    text = metadata.get("character")
    if text is None and labels is not None:
        path = (labels if labels.is_dir() else labels.parent) / ALPHABET_FILE
        text = "\n".join(read_lines(path)) if path.is_file() else None
    if not text:
        return None
    lines = re.split(r"\r?\n", text.rstrip("\r\n"))
    return lines if len(lines) > 1 else list(lines[0])
