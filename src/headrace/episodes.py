"""Adding steps up into episodes."""

from collections import defaultdict
from collections.abc import Collection
from statistics import fmean
from typing import Any

import numpy as np

from headrace import codec
from headrace.codec import Array
from headrace.spaces import finite, read_array
from headrace.step import Step
from headrace.v1.play_pb2 import Episode, Open


class Tally:
    """The return and length so far of each slot's episode."""

    def __init__(self, slots: int) -> None:
        self.returns: Array = np.zeros(slots)
        self.steps: Array = np.zeros(slots, np.int64)

    def add(self, step: Step) -> list[Episode]:
        """The episodes that this step finished, in the order of its endings."""
        self.returns += step.reward
        self.steps += 1
        if not (endings := step.endings):
            return []
        slots, measures = endings.slots, endings.measures or {}
        flags = (
            [None] * len(slots) if array is None else array.tolist() for array in (endings.success, endings.diverged)
        )
        columns = (
            self.returns[slots].tolist(),
            self.steps[slots].tolist(),
            *flags,
            *(a.tolist() for a in measures.values()),
        )
        self.returns[slots] = self.steps[slots] = 0
        return [
            Episode(
                total_reward=total,
                steps=steps,
                success=won,
                diverged=broke,
                measures=dict(zip(measures, values, strict=True)),
            )
            for total, steps, won, broke, *values in zip(*columns, strict=True)
        ]

    def write(self, message: Open) -> None:
        codec.write(message.episode_return, self.returns)
        codec.write(message.episode_steps, self.steps)

    @classmethod
    def read(cls, message: Open) -> "Tally":
        tally = cls(message.slots)
        for name, totals in ("episode_return", tally.returns), ("episode_steps", tally.steps):
            if message.HasField(name):  # type: ignore[arg-type]
                given = read_array(getattr(message, name), name, totals.shape)
                finite(given, name)
                totals[:] = given
        tally.steps.clip(0, 2**53, out=tally.steps)
        return tally


class FirstEpisodes:
    """The first episode of each slot. Taking whichever finish first would favour short ones."""

    def __init__(self, slots: int, max_steps: int) -> None:
        self._tally, self._slots, self._steps_left = Tally(slots), slots, max_steps
        self._found: dict[int, Episode] = {}

    @property
    def complete(self) -> bool:
        return len(self._found) == self._slots or not self._steps_left

    def add(self, step: Step) -> None:
        self._steps_left -= 1
        episodes = self._tally.add(step)
        if step.endings:
            self._found = dict(zip(step.endings.slots.tolist(), episodes, strict=True)) | self._found

    def episodes(self) -> list[Episode]:
        """One for each slot. An episode that is still running counts as it stands."""
        running = zip(self._tally.returns.tolist(), self._tally.steps.tolist(), strict=True)
        return [
            self._found.get(slot, Episode(total_reward=total, steps=steps))
            for slot, (total, steps) in enumerate(running)
        ]


def score(episodes: Collection[Episode]) -> dict[str, Any]:
    """Of those that were scored, if any: `mean_return`, `mean_length`, and the task's `success_rate` and `measures`."""
    if not (episodes := [episode for episode in episodes if not episode.cause]):
        return {}
    scores: dict[str, Any] = {
        "mean_return": fmean(episode.total_reward for episode in episodes),
        "mean_length": fmean(episode.steps for episode in episodes),
    }
    if any(episode.HasField("success") for episode in episodes):
        scores["success_rate"] = fmean(episode.success for episode in episodes)
    measured = defaultdict(list)
    for episode in episodes:
        for name, value in episode.measures.items():
            measured[name].append(value)
    return scores | ({"measures": {name: fmean(measured[name]) for name in sorted(measured)}} if measured else {})
