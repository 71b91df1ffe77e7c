"""A real job: rapidocr's text recogniser made 1.5 times faster on rendered lines.

python benchmarks/recogniser.py PP-OCRv6_rec_small.onnx --text FILE --fonts /usr/share/fonts --out results/

The samples come from the first half of the text and the test lines from the second.
"""

import json
from difflib import SequenceMatcher
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import typer
from judging import run_command, session, speedup
from PIL import Image, ImageDraw, ImageFilter, ImageFont

HEIGHT = 48
WIDTH = 320


def render(words: list[str], fonts: list[Path], count: int, seed: int) -> tuple[np.ndarray, list[str]]:
    random = np.random.default_rng(seed)
    images = []
    lines = []
    for _ in range(count):
        font = ImageFont.truetype(fonts[random.integers(len(fonts))], int(random.integers(22, 34)))
        start = random.integers(len(words) - 6)
        line = " ".join(word.title() if random.random() < 0.2 else word for word in words[start : start + 6])
        while font.getlength(line) > WIDTH - 16:
            line = line[:-1].rstrip()
        image = Image.new("RGB", (WIDTH, HEIGHT), tuple(random.integers(170, 256, 3)))
        ImageDraw.Draw(image).text(
            (random.integers(2, 12), HEIGHT / 2), line, tuple(random.integers(0, 90, 3)), font, "lm"
        )
        pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(random.uniform(0, 1)))) + random.normal(
            0, 5, (HEIGHT, WIDTH, 3)
        )
        images.append(pixels.transpose(2, 0, 1) / 127.5 - 1)
        lines.append(line)
    return np.array(images, np.float32), lines


def character_accuracy(model: Path, images: np.ndarray, lines: list[str]) -> float:
    """One minus the characters changed, added or lost, over the characters rendered, in percent."""
    listed = next(entry.value for entry in onnx.load(model).metadata_props if entry.key == "character")
    alphabet = ["", *listed.splitlines(), " "]
    runtime = session(model, threads=0)
    errors = 0
    for image, line in zip(images, lines, strict=True):
        picks = runtime.run(None, {"x": image[None]})[0][0].argmax(1)
        read = "".join(alphabet[pick] for pick in picks[np.diff(picks, prepend=-1) != 0]).strip()
        edits = SequenceMatcher(None, line, read, autojunk=False).get_opcodes()
        errors += sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal")
    return round(100 * (1 - errors / sum(map(len, lines))), 2)


def main(
    model: Path,
    text: Annotated[Path, typer.Option()],
    fonts: Annotated[Path, typer.Option()],
    out: Annotated[Path, typer.Option()],
    time_limit: str = "3m",
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    words = [word for word in text.read_text().split() if word.isalnum()]
    faces = sorted(fonts.rglob("*.ttf"))
    np.savez(out / "lines.npz", x=render(words[: len(words) // 2], faces, 600, seed=0)[0])
    arguments = ["compress", model, "--data", out / "lines.npz", "--out", out / "small", "--speedup", 1.5]
    row = run_command([*arguments, "--time-limit", time_limit], out / "cache", out / "compress.log")
    result = out / "small" / ("model.onnx" if row["exit"] == 0 else "closest.onnx")
    images, lines = render(words[len(words) // 2 :], faces, 300, seed=1)
    row["speedup"] = round(speedup(model, result, {"x": images[:1]}), 2)
    row["before"] = character_accuracy(model, images, lines)
    row["after"] = character_accuracy(result, images, lines)
    print(json.dumps(row))


if __name__ == "__main__":
    typer.run(main)
