"""Sound files for models that take waveforms: mixed to one channel, resampled, and cut to the model's frames."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from compressnas.errors import InputError, first_line
from compressnas.samples.preprocess import RATES, Preprocess, stated_preprocess
from compressnas.samples.reading import Reading, extra_package
from compressnas.samples.recordings import Recordings
from compressnas.samples.sources import Sample

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
USUAL_RATE = 16_000
STREAMED_SECONDS = 0.032  # The frame of a model with state that takes any length.
LONGEST_SECONDS = 10  # That of any other model that takes any length.
MAX_FRAMES = 20_000
MAX_VALUES = 2**28
_RATE_NAME = re.compile(r"sr|.*rate", re.IGNORECASE)
_LENGTH_NAME = re.compile(r".*len(s|gth|gths)?", re.IGNORECASE)


class Sounds(Recordings):
    """Successive frames of each sound file, from -1 to 1, with the rate and the length where the model takes them."""

    def __init__(self, root: Path, paths: Sequence[Path], reading: Reading) -> None:
        self._inputs = reading.inputs
        self._wave = next((spec for spec in self._inputs if spec.dtype.kind == "f"), self._inputs[0])
        dims = reading.sample_dims(self._wave)
        long_axes = [axis for axis, size in enumerate(dims) if size != 1]
        if len(long_axes) != 1 or self._wave.dtype not in (np.float32, np.float16, np.int16):
            raise InputError(
                f"{root} holds sound, but the input {self._wave.describe()} is not a waveform of one channel; "
                "compute what the model takes, and pass it as an .npz file."
            )
        self._shape = [1 if size == 1 else -1 for size in dims]
        settings = reading.preprocess or stated_preprocess(reading.metadata) or Preprocess()
        length = dims[long_axes[0]]
        if length and settings.frame not in (None, length):
            raise InputError(f"The frame in --preprocess does not fit the input {self._wave.describe()}; leave it out.")
        length = length or settings.frame
        self._rate = settings.rate or self._model_rate(reading, paths[0], length)
        self._any_length = not length and not reading.interface.states
        self._length = length or round(self._rate * (LONGEST_SECONDS if self._any_length else STREAMED_SECONDS))
        self._hop = settings.hop or self._length
        super().__init__(root, paths, reading, min(MAX_FRAMES, MAX_VALUES // self._length))

    def _model_rate(self, reading: Reading, first: Path, length: int | None) -> int:
        stated = reading.metadata.get("sample_rate", "")
        if stated.isdecimal() and int(stated) in RATES:
            return int(stated)
        wave, rate = _read(first, LONGEST_SECONDS)
        if len(wave) != length:  # A clip of just the input's length was cut for this model, at its rate.
            rate = USUAL_RATE
        self.notes = [f"The model is taken to hear {rate} Hz; if it does not, add rate=HZ to --preprocess."]
        return rate

    def _frames(self, path: Path, most: int) -> Iterator[Sample]:
        wave, rate = _read(path, ((most - 1) * self._hop + self._length) / self._rate + 0.1)
        if rate != self._rate:
            wave = extra_package("soxr", "audio").resample(wave, rate, self._rate)
        if len(wave) > self._length or len(wave) - self._length // 2 > self._hop:
            self.divided = path
        # What is left at the end makes a frame if it fills half of one, or if it is all that the file has.
        starts = range(0, max(len(wave) - self._length // 2, min(len(wave), 1)), self._hop)
        for start in starts[:most]:
            yield self._sample(wave[start : start + self._length])

    def _sample(self, wave: np.ndarray) -> Sample:
        frame = wave if self._any_length else np.pad(wave, (0, self._length - len(wave)))
        if self._wave.dtype == np.int16:
            frame = (frame * 2**15).round().clip(-(2**15), 2**15 - 1).astype(np.int16)
        sample = {self._wave.name: frame.reshape(self._shape)}
        for spec in self._inputs:
            for name, value in ((_RATE_NAME, self._rate), (_LENGTH_NAME, len(wave))):
                if spec.dtype.kind == "i" and name.fullmatch(spec.name):
                    sample[spec.name] = np.full([1] * len(spec.dims), value)
        return sample


def _read(path: Path, seconds: float) -> tuple[np.ndarray, int]:
    """The beginning of a file in one channel, and its rate."""
    soundfile = extra_package("soundfile", "audio")
    try:
        with soundfile.SoundFile(path) as file:
            channels = file.read(math.ceil(seconds * file.samplerate), "float32", always_2d=True)
            return channels.mean(1), file.samplerate
    except soundfile.SoundFileError as error:
        raise InputError(f"Cannot read the sound {path} ({first_line(error)}); replace or remove it.") from error
