"""Episodes as training rows, one for each decision, and the replay that keeps them all."""

import numpy as np

from headrace.chunks.recording import Recorded
from headrace.chunks.residual import Residual
from headrace.codec import Array, Arrays
from headrace.v1.robot_pb2 import SOURCE_HUMAN


def backups(episode: Recorded, gamma: float, windows: int) -> tuple[Array, Array, Array]:
    """For decisions 0, 1 and so on: `reward`, `discount` and `ahead`, where Q_k = reward + discount Q_(k + ahead).

    A backup spans 1 or 2 `windows`, with R_k the discounted reward of window k, g = gamma^n, and m_k = 0 after the end:

        R_k + g m_k Q_k+1        or        R_k + g m_k R_k+1 + g^2 m_k m_k+1 Q_k+2

    An episode that was cut short within a window has no row for that window, whose next state is off the grid.
    """
    n, count = episode.rewards.shape[1], len(episode.rewards) - 1
    count -= bool(count and not episode.terminated and not episode.sources[count - 1].all())
    reward, discount = episode.rewards[:count] @ gamma ** np.arange(n), np.full(count, gamma**n)
    discount[count - 1 :] *= not episode.terminated
    ahead = np.ones(count, np.int64)
    if windows == 2:
        reward[:-1] = reward[:-1] + discount[:-1] * reward[1:]
        discount[:-1], ahead[:-1] = discount[:-1] * discount[1:], 2
    return reward, discount, ahead


class Rows:
    """Append-only, so a `snapshot` stays true while more are added. Each situation is held once."""

    def __init__(self, residual: Residual, gamma: float, windows: int) -> None:
        self._residual, self._gamma, self._windows = residual, gamma, windows
        self._situations, self._decisions = _Table(), _Table()

    def add(self, episode: Recorded) -> int:
        """Returns how many rows that made."""
        reward, discount, ahead = backups(episode, self._gamma, self._windows)
        known = np.array([proposal is not None for proposal in episode.proposals])
        decisions = np.flatnonzero(known[: len(reward)] & known[np.arange(len(reward)) + ahead])
        if not decisions.size:
            return 0
        stand_in, situations = next(filter(None, episode.proposals)), []
        for observation, proposal, issued in zip(episode.observations, episode.proposals, episode.issued, strict=True):
            reference, token = proposal or stand_in  # no row uses more of such a window than what it issued
            situations.append(self._residual.situation(observation, token, reference, issued))
        here = self._situations.size + decisions
        self._situations.extend({key: np.stack([one[key] for one in situations]) for key in situations[0]})
        human = episode.sources[decisions + 1] == SOURCE_HUMAN
        backup = {"reward": reward[decisions].astype(np.float32), "discount": discount[decisions].astype(np.float32)}
        self._decisions.extend({"here": here, "next": here + ahead[decisions], "human": human, **backup})
        return decisions.size

    def snapshot(self) -> tuple[Arrays, Arrays]:
        return self._situations.view(), self._decisions.view()


def gather(snapshot: tuple[Arrays, Arrays], chosen: Array) -> dict[str, Array | Arrays]:
    """Those rows: `now` and `next` are situations, `executed` is [n, d], and `human` says which of its frames were."""
    situations, decisions = snapshot
    here, after = decisions["here"][chosen], decisions["next"][chosen]
    return {
        "now": {key: array[here] for key, array in situations.items()},
        "next": {key: array[after] for key, array in situations.items()},
        "executed": situations["committed"][here + 1],
        **{key: decisions[key][chosen] for key in ("human", "reward", "discount")},
    }


class _Table:
    def __init__(self) -> None:
        self._arrays: Arrays = {}
        self.size = 0

    def extend(self, rows: Arrays) -> None:
        start, self.size = self.size, self.size + len(next(iter(rows.values())))
        for key, new in rows.items():
            if len(old := self._arrays.get(key, new[:0])) < self.size:
                self._arrays[key] = np.empty((2 * self.size, *new.shape[1:]), new.dtype)
                self._arrays[key][:start] = old[:start]
            self._arrays[key][start : self.size] = new

    def view(self) -> Arrays:
        return {key: array[: self.size] for key, array in self._arrays.items()}
