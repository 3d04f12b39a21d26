"""What the run has done so far, how fast, and whether that is enough."""

import math
import time
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from google.protobuf import json_format

from headrace.config import Config
from headrace.episodes import score
from headrace.v1.buffer_pb2 import Ledger
from headrace.v1.play_pb2 import Episode

RATES = "steps_per_second", "episodes_per_second", "learner_busy"
_TOTALS = "updates", "env_steps", "episodes", "skipped_updates", "max_staleness_trained"


class Mark(NamedTuple):
    """A moment to measure rates from."""

    time: float
    env_steps: int
    episodes: int
    busy: float


class Progress:
    def __init__(self, config: Config, launched: float, saved: Mapping[str, Any]) -> None:
        """`saved` is what `save` gave, or empty for a new run."""
        self._config, self._launched = config, launched
        self.totals: dict[str, int] = {name: saved.get(name, 0) for name in _TOTALS}
        self.ledger = json_format.ParseDict(saved.get("ledger", {}), Ledger())
        recent = (json_format.ParseDict(episode, Episode()) for episode in saved.get("recent_episodes", ()))
        self._recent = deque(recent, maxlen=config.return_window)
        self._busy, self._updates_here, self._trained_episodes = 0.0, 0, 0
        self._steady = self._latest = self.mark()._replace(time=launched)

    def save(self) -> dict[str, Any]:
        as_json = json_format.MessageToDict
        return {**self.totals, "ledger": as_json(self.ledger), "recent_episodes": list(map(as_json, self._recent))}

    def add(self, update: "Update", ledger: Ledger, episodes: Iterable[Episode]) -> None:
        """Books a committed update. `episodes` are all that finished meanwhile, trained on or not."""
        totals, self.ledger = self.totals, ledger
        totals["updates"] += 1
        totals["env_steps"] += self._config.algorithm.batch_steps
        totals["skipped_updates"] += update.skipped
        totals["max_staleness_trained"] = max(totals["max_staleness_trained"], update.staleness)
        for episode in episodes:
            totals["episodes"] += 1
            # A copy, or each would keep its whole message alive.
            self._recent.append(Episode.FromString(episode.SerializeToString()))
        self._busy += update.seconds
        self._trained_episodes += update.episodes
        self._updates_here += 1
        # The first batches are collected while the update compiles, and would flatter the rates.
        if self._updates_here == self._config.algorithm.max_staleness + 3:
            self._steady = self._latest
        self._latest = self.mark()

    @property
    def seconds(self) -> float:
        return time.time() - self._launched

    def mark(self) -> Mark:
        return Mark(time.time(), self.totals["env_steps"], self._trained_episodes, self._busy)

    def stop_reason(self) -> str | None:
        stop, totals = self._config.stop, self.totals
        full = stop.mean_return is not None and len(self._recent) == self._config.return_window
        reached = {
            "mean_return": full
            and math.fsum(e.total_reward for e in self._recent) / len(self._recent) >= (stop.mean_return or 0),
            "env_steps": stop.env_steps and totals["env_steps"] >= stop.env_steps,
            "updates": stop.updates and totals["updates"] >= stop.updates,
            "seconds": stop.seconds and self.seconds >= stop.seconds,
        }
        return next((reason for reason, met in reached.items() if met), None)

    def report(self, since: Mark | None = None) -> dict[str, Any]:
        """The totals, and the rates from `since`, or from the end of warm-up, to the latest update."""
        start, end, ledger = since or self._steady, self._latest, self.ledger
        elapsed = end.time - start.time or math.inf
        return {
            "seconds": round(self.seconds, 3),
            **self.totals,
            "mean_return": None,
            **score(self._recent),
            "steps_per_second": (end.env_steps - start.env_steps) / elapsed,
            "episodes_per_second": (end.episodes - start.episodes) / elapsed,
            "learner_busy": min(1.0, (end.busy - start.busy) / elapsed),
            "ledger": {
                "produced": ledger.produced,
                "trained": ledger.trained,
                "pending": ledger.leased + ledger.queued + ledger.in_update,
                "dropped": dict(sorted(ledger.dropped.items())),
            },
        }

    @property
    def latest(self) -> Mark:
        """When the latest update was booked."""
        return self._latest


class Update(NamedTuple):
    seconds: float  # on the device
    staleness: int  # of its oldest item
    episodes: int  # that ended in its batch
    skipped: bool
