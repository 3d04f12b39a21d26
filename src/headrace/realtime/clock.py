"""When frames happen, and whether a chunk has come in time."""

import random
import time
from dataclasses import dataclass
from typing import Any, Protocol


class Pending(Protocol):
    """A chunk that has been asked for, as gRPC's and the standard library's futures are."""

    def done(self) -> bool: ...

    def result(self) -> Any: ...


@dataclass(frozen=True)
class Clock:
    """The wall's by default. A virtual one waits for nothing but chunks, and so is deterministic."""

    virtual: bool = False
    latency: int = 0
    """On a virtual clock, the frames that a chunk takes."""
    late_share: float = 0.0
    """A drill: so many of the chunks are treated as late."""
    synchronous: bool = False
    """For comparison, on a virtual clock: decide at the end of each window, with the world paused."""


class Ticking:
    """A clock, in one episode. Frame f is at f / rate from its start, whatever has come late before."""

    def __init__(self, clock: Clock, rate_hz: float, seed: int) -> None:
        self._clock, self._period, self._drill = clock, 1 / rate_hz, random.Random(seed)
        self._start, self._issued = time.monotonic(), 0.0
        self.late_frames = 0

    def wait(self, frame: int) -> None:
        if not self._clock.virtual:
            time.sleep(max(0.0, self._start + frame * self._period - time.monotonic()))

    def issuing(self, frame: int) -> float:
        """Notes that the frame goes out now. Returns the share of a frame, up to 1, that has passed since the last."""
        if self._clock.virtual:
            return 1.0
        before, self._issued = self._issued, time.monotonic()
        self.late_frames += self._issued > self._start + (frame + 1) * self._period
        return min(1.0, (self._issued - before) / self._period)

    def in_time(self, pending: Pending, frames: int) -> bool:
        """Whether a chunk that was asked for so many frames ago counts as here."""
        here = self._clock.latency <= frames if self._clock.virtual else pending.done()
        return self._drill.random() >= self._clock.late_share and here
