"""What each window is to issue, given the chunks that came and those that did not."""

from typing import NamedTuple

import numpy as np

from headrace import codec
from headrace.codec import Array
from headrace.errors import InputError
from headrace.v1 import robot_pb2 as pb


class Plan(NamedTuple):
    actions: list[Array | None]  # None holds
    source: pb.Source.ValueType  # of those that are not None
    missed: bool = False


class Schedule:
    """Chunks are never blended: a window has the execution slots of its own, or else the tail of the last good one."""

    def __init__(self, episode: str, window: int, width: int) -> None:
        self._episode, self._n, self._width = episode, window, width
        self._tail: Array = np.zeros((0, width))
        self.held = 0
        """Windows in a row that had nothing but holds, for want of a chunk."""

    def hold(self) -> Plan:
        """For an episode's start, and after a human lets go, when what was planned is for another pose."""
        self._tail = self._tail[:0]
        return Plan([None] * self._n, pb.SOURCE_HOLD)

    def follow(self, decision: int, chunk: pb.DecideResponse | None) -> Plan:
        """The plan of window `decision` + 1, from whatever came in time for it."""
        n, actions = self._n, chunk and self._usable(decision, chunk)
        if actions is not None:
            sound = np.isfinite(actions[2 * n :]).all(1).cumprod(dtype=bool)
            self._tail, self.held = actions[2 * n :][sound], 0
            return Plan(list(actions[n : 2 * n]), pb.SOURCE_POLICY)
        filling, self._tail = self._tail[:n], self._tail[n:]
        self.held += not len(filling)
        return Plan([*filling, *[None] * (n - len(filling))], pb.SOURCE_TAIL, missed=True)

    def _usable(self, decision: int, chunk: pb.DecideResponse) -> Array | None:
        try:
            actions = codec.read(chunk.actions).astype(np.float64)
        except InputError:
            return None
        ours = (chunk.episode, chunk.decision) == (self._episode, decision)
        whole = actions.shape[1:] == (self._width,) and len(actions) >= 2 * self._n
        return actions if ours and whole and np.isfinite(actions[self._n : 2 * self._n]).all() else None
