"""One camera's frames to and from mp4 files, each of which holds several episodes."""

import io
from collections.abc import Generator, Iterator
from fractions import Fraction
from pathlib import Path

import av

from headrace.codec import Array
from headrace.errors import InputError
from headrace.lerobot.layout import blaming

# Without chroma subsampling any size can be encoded, and a small object keeps its colour.
PIXEL_FORMAT = "yuv444p"
# LeRobot trains on frames in random order, so every other one is a key frame.
_OPTIONS = {"preset": "veryfast", "crf": "18", "g": "2", "bf": "0"}


def encode(images: Array, rate: Fraction) -> bytes:
    """An mp4 of uint8 [T, H, W, 3]."""
    clip = io.BytesIO()
    with av.open(clip, "w", format="mp4") as file:
        height, width = images.shape[1:3]
        stream = file.add_stream("libx264", rate, _OPTIONS, height=height, width=width, pix_fmt=PIXEL_FORMAT)
        for image in images:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image.copy(), "rgb24")))
        file.mux(stream.encode())
    return clip.getvalue()


class Reel:
    """An mp4 of clips from `encode`, end to end. They are not encoded again."""

    def __init__(self, path: Path) -> None:
        self._file = av.open(path.absolute(), "w")
        self._end = 0

    def write(self, clip: bytes) -> None:
        with av.open(io.BytesIO(clip), "r") as source:
            if not self._file.streams:
                self._file.add_stream_from_template(source.streams.video[0])
            for packet in source.demux():
                if packet.duration:  # the last packet only marks the end
                    packet.stream, packet.pts, packet.dts = self._file.streams[0], self._end, self._end
                    self._end += packet.duration
                    self._file.mux(packet)

    def close(self) -> None:
        self._file.close()


class Player:
    """Keeps its place between episodes, so that a file whose episodes are in order is decoded once."""

    def __init__(self, fps: float) -> None:
        self._slack = 0.5 / fps
        self._path: Path | None = None
        self._frames: Generator[av.VideoFrame] | None = None
        self._time = 0.0

    def play(self, path: Path, times: Array) -> Iterator[Array]:
        """The image, uint8 [H, W, 3], at each of these rising times in seconds."""
        with blaming(path):
            if self._frames is None or path != self._path or times[0] <= self._time + self._slack:
                self.close()
                self._path, self._frames = path, _decode(path, times[0] - self._slack)
            for time in times:
                frame = next((frame for frame in self._frames if frame.time > time - self._slack), None)
                if frame is None or frame.time > time + self._slack:
                    raise InputError(f"{path} has too few frames: there is none at {time:.3f} s")
                if frame.is_corrupt:
                    raise InputError(f"{path} is damaged at {time:.3f} s")
                self._time = frame.time
                yield frame.to_ndarray(format="rgb24")

    def close(self) -> None:
        if self._frames:
            self._frames.close()


def _decode(path: Path, start: float) -> Generator[av.VideoFrame]:
    # Left to guess the format, FFmpeg would follow a playlist to other files and hosts.
    with av.open(path.absolute(), "r", format="mp4") as file:
        if start > 0:
            file.seek(int(start * av.time_base))
        yield from file.decode(video=0)
