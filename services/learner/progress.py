"""What the run has done so far, how fast, and whether that is enough."""

import math
import operator
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf import json_format

from headrace.chat_wire import status_name
from headrace.configure import RunConfig
from headrace.episodes import score
from headrace.v1.buffer_pb2 import Ledger
from headrace.v1.play_pb2 import Episode

RATES = (
    "steps_per_second",
    "episodes_per_second",
    "learner_busy",
    "tokens_per_second",
    "padding",
    "sequences_per_episode",
)
_TOTALS = "updates", "env_steps", "episodes", "diverged_episodes", "skipped_updates", "max_staleness_trained"
_MAX_CAUSES = 100


class Contents(NamedTuple):
    """Of one batch, or of several."""

    steps: int = 0
    episodes: int = 0  # that ended in it
    tokens: int = 0  # that the devices computed
    slots: int = 0  # those, and their padding
    sequences: int = 0


class Update(NamedTuple):
    seconds: float  # on the device
    staleness: int  # of its oldest item
    contents: Contents
    skipped: bool


class Mark(NamedTuple):
    """A moment to measure rates from."""

    time: float
    trained: Contents
    busy: float


class Progress:
    def __init__(self, config: RunConfig, launched: float, saved: Mapping[str, Any]) -> None:
        """`saved` is what `save` gave, or empty for a new run."""
        self._config, self._launched = config, launched
        self.totals: dict[str, int] = {name: saved.get(name, 0) for name in _TOTALS}
        self.ledger = json_format.ParseDict(saved.get("ledger", {}), Ledger())
        recent = (json_format.ParseDict(episode, Episode()) for episode in saved.get("recent_episodes", ()))
        self._recent = deque(recent, maxlen=max(20, config.env.count))
        self._endings: Counter[str] = Counter(saved.get("endings", {}))
        self._causes: Counter[str] = Counter(saved.get("unscored_by_cause", {}))
        self._deadlines: Counter[str] = Counter()
        self._busy, self._updates_here, self._trained = 0.0, 0, Contents()
        self._steady = self._latest = self.mark()._replace(time=launched)

    def save(self) -> dict[str, Any]:
        as_json = json_format.MessageToDict
        recent = list(map(as_json, self._recent))
        return {**self.totals, **self._statuses(), "ledger": as_json(self.ledger), "recent_episodes": recent}

    def add(self, update: Update, ledger: Ledger, episodes: Iterable[Episode]) -> None:
        """Books a committed update. `episodes` are all that finished meanwhile, trained on or not."""
        totals, self.ledger = self.totals, ledger
        totals["updates"] += 1
        totals["env_steps"] += update.contents.steps
        totals["skipped_updates"] += update.skipped
        totals["max_staleness_trained"] = max(totals["max_staleness_trained"], update.staleness)
        self.book(episodes)
        self._busy += update.seconds
        self._trained = Contents(*map(operator.add, self._trained, update.contents))
        self._updates_here += 1
        # The first batches are collected while the update compiles, and would flatter the rates.
        if self._updates_here == self._config.algorithm.max_staleness + 3:
            self._steady = self._latest
        self._latest = self.mark()

    def recount(self, episodes: Sequence[Episode]) -> None:
        """Replaces the episodes so far with these, which an archive has, whatever the checkpoint knew of."""
        self._recent.clear()
        self._causes.clear()
        self.totals |= {"episodes": 0, "env_steps": sum(episode.steps for episode in episodes)}
        self.book(episodes)

    def book(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            if episode.deadlines:
                self._deadlines.update(deadlines=episode.deadlines, missed_deadlines=episode.missed_deadlines)
            if episode.status:
                self._endings[status_name(episode.status)] += 1
            if cause := episode.cause:
                self._causes[cause if cause in self._causes or len(self._causes) < _MAX_CAUSES else "other"] += 1
                continue
            self.totals["episodes"] += 1
            self.totals["diverged_episodes"] += episode.diverged
            # A copy, or each would keep its whole message alive.
            kept = Episode()
            kept.CopyFrom(episode)
            kept.ClearField("transcript")
            self._recent.append(kept)

    @property
    def seconds(self) -> float:
        return time.time() - self._launched

    def mark(self) -> Mark:
        return Mark(time.time(), self._trained, self._busy)

    def stop_reason(self) -> str | None:
        stop, totals = self._config.stop, self.totals
        full = stop.mean_return is not None and len(self._recent) == self._recent.maxlen
        reached = {
            "mean_return": full
            and math.fsum(e.total_reward for e in self._recent) / len(self._recent) >= (stop.mean_return or 0),
            "env_steps": stop.env_steps and totals["env_steps"] >= stop.env_steps,
            "episodes": stop.episodes and totals["episodes"] >= stop.episodes,
            "updates": stop.updates and totals["updates"] >= stop.updates,
            "seconds": stop.seconds and self.seconds >= stop.seconds,
        }
        return next((reason for reason, met in reached.items() if met), None)

    def report(self, since: Mark | None = None) -> dict[str, Any]:
        """The totals, and the rates from `since`, or from the end of warm-up, to the latest update."""
        start, end, ledger = since or self._steady, self._latest, self.ledger
        elapsed = end.time - start.time or math.inf
        steps, episodes, tokens, slots, sequences = map(operator.sub, end.trained, start.trained)
        return {
            "seconds": round(self.seconds, 3),
            **self.totals,
            "mean_return": None,
            **score(self._recent),
            "steps_per_second": steps / elapsed,
            "episodes_per_second": episodes / elapsed,
            **({"tokens_per_second": tokens / elapsed, "padding": 1 - tokens / slots} if slots else {}),
            **({"sequences_per_episode": sequences / episodes} if sequences else {}),
            "learner_busy": min(1.0, (end.busy - start.busy) / elapsed),
            **self._statuses(),
            **self._deadlines,
            **({"discarded_episodes": self._causes["discarded"]} if self._deadlines else {}),
            "ledger": {
                "produced": ledger.produced,
                "trained": ledger.trained,
                "pending": ledger.leased + ledger.queued + ledger.in_update,
                "dropped": dict(sorted(ledger.dropped.items())),
            },
        }

    def _statuses(self) -> dict[str, dict[str, int]]:
        """Only an agent run's episodes have any."""
        return {"endings": dict(self._endings), "unscored_by_cause": dict(self._causes)} if self._endings else {}

    @property
    def latest(self) -> Mark:
        """When the latest update was booked."""
        return self._latest
