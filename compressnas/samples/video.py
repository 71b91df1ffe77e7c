"""Video files, read with PyAV. Their frames are prepared as images are."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from compressnas.errors import InputError, first_line
from compressnas.samples.folders import file_facts
from compressnas.samples.pictures import PictureInput
from compressnas.samples.reading import Reading, extra_package
from compressnas.samples.recordings import Recordings
from compressnas.samples.sources import Sample

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv")
MAX_FRAMES = 1000
KEY_FRAME_SECONDS = 2  # Where the frames taken are this far apart, only key frames are decoded.


class Videos(Recordings):
    """Frames spread evenly over each video, or its first frames for a model with state."""

    def __init__(self, root: Path, paths: Sequence[Path], reading: Reading) -> None:
        self._input = PictureInput(root, reading)
        self.divided = paths[0]
        self._successive = bool(reading.interface.states)
        settings = self._input.settings
        self.fingerprint = repr((settings, file_facts(paths), *settings.further_settings()))
        super().__init__(root, paths, reading, MAX_FRAMES)

    def __getitem__(self, index: int) -> Sample:
        sample = super().__getitem__(index)
        return sample | {self._input.spec.name: self._input.array(sample[self._input.spec.name])}

    def _frames(self, path: Path, most: int) -> Iterator[Sample]:
        av = extra_package("av", "video")
        try:
            # Opened here and with no protocol allowed, a playlist in disguise cannot make FFmpeg read anything else.
            with path.open("rb") as file, av.open(file, container_options={"protocol_whitelist": "none"}) as container:
                if not container.streams.video:
                    raise InputError(f"{path} has no video track; replace or remove it.")
                seconds = 0 if self._successive else (container.duration or 0) / av.time_base
                for frame in islice(_spaced(container, seconds / most), most):
                    image = frame.to_image().rotate(frame.rotation, expand=True)
                    yield {self._input.spec.name: self._input.resized(image.convert(self._input.mode))}
        except (av.FFmpegError, OSError) as error:
            raise InputError(f"Cannot read the video {path} ({first_line(error)}); replace or remove it.") from error


def _spaced(container: Any, seconds: float) -> Iterator[Any]:
    """The first frame of each stretch of so many seconds."""
    stream = container.streams.video[0]
    stream.thread_type = "AUTO"
    if seconds >= KEY_FRAME_SECONDS:
        stream.codec_context.skip_frame = "NONKEY"
    last = None
    for number, frame in enumerate(container.decode(stream)):
        stretch = frame.time // seconds if seconds and frame.time is not None else number
        if stretch != last:
            yield frame
        last = stretch
