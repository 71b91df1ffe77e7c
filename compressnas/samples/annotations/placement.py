"""Where a picture lies in the model's input, so that its boxes and masks can follow it there."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from compressnas.errors import InputError

# EXIF orientations that exchange the axes, and whether x and y then run backwards.
QUARTER_TURNS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
ASPECT_TOLERANCE = 0.02

type Pair = tuple[int, int]  # Along x, and along y.


@dataclass(frozen=True)
class Placement:
    """A picture's place in the input. Padding puts its corner inside the input, and a crop puts it outside."""

    corner: Pair
    size: Pair
    input_size: Pair
    file_size: Pair  # Upright, after any turn.
    orientation: int = 1

    def is_unturned(self, size: Pair, picture: Path) -> bool:
        """Whether labels that were drawn at this size lie on the stored pixels, before their EXIF turn."""
        width, height = self.file_size
        for unturned in (False, True) if self.orientation in QUARTER_TURNS else (False,):
            x, y = size[::-1] if unturned else size
            if abs(x * height - y * width) <= ASPECT_TOLERANCE * y * width + max(width, height):
                return unturned
        raise InputError(
            f"The labels of {picture} are for a picture of {size[0]}x{size[1]}, but it is {width}x{height}; "
            "give the labels of these very images."
        )

    def boxes(self, corners: np.ndarray, unturned: bool = False) -> np.ndarray:
        """From [box, (left, top, right, bottom)] in shares of the picture to the same in the input's pixels."""
        points = corners.reshape(-1, 2, 2)
        if unturned:
            points = np.sort(np.where(QUARTER_TURNS[self.orientation], 1 - points[..., ::-1], points[..., ::-1]), 1)
        return (points * self.size + self.corner).reshape(-1, 4)

    def mask(self, values: np.ndarray, outside: int, unturned: bool = False) -> np.ndarray:
        """The value under each of the input's pixels, or `outside` under its padding."""
        if unturned:
            step_x, step_y = (-1 if backwards else 1 for backwards in QUARTER_TURNS[self.orientation])
            values = values.T[::step_y, ::step_x]
        columns, rows = (
            np.floor((np.arange(count) + 0.5 - start) / size * stored).astype(int).clip(-1, stored) + 1
            for count, start, size, stored in zip(
                self.input_size, self.corner, self.size, values.shape[::-1], strict=True
            )
        )
        return np.pad(values, 1, constant_values=outside)[np.ix_(rows, columns)]
