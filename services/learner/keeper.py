"""Keeping checkpoints of a run: the latest ones, and the best."""

import asyncio
import logging
from typing import Any, NamedTuple

from headrace import checkpoints, trees
from headrace.algorithms import State
from headrace.configure import RunConfig
from headrace.episodes import score
from headrace.run_dir import RunDir
from headrace.services.learner.metrics import MetricsLog
from headrace.services.learner.progress import Progress
from headrace.services.learner.publisher import Published, Publisher
from headrace.spaces import Spaces
from headrace.waiting import Latest

log = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    """The run as of one committed version."""

    state: State
    published: Published
    progress: dict[str, Any]


class Keeper:
    def __init__(self, run: RunDir, config: RunConfig, spaces: Spaces | None, progress: Progress) -> None:
        self._run, self._config, self._spaces, self._progress = run, config, spaces, progress
        self._saving = asyncio.Lock()
        self.committed: Latest[tuple[State, Published]] = Latest()
        """The loop sets this, together with the progress."""

    async def save(self) -> None:
        """Saves a checkpoint of the latest committed version, if there is any."""
        if self.committed.value:
            await self._save(self._snapshot(), best=None)

    async def keep_latest(self) -> None:
        while True:
            await asyncio.sleep(self._config.checkpoint.every_seconds)
            await self.save()

    async def keep_best(self, every_steps: int, publisher: Publisher, metrics: MetricsLog) -> None:
        """One evaluation at a time: any that fall due meanwhile are left out, so training never waits."""
        best = float("-inf")
        if (saved := checkpoints.latest(self._run.best)) and (scores := checkpoints.load_notes(saved).scores):
            best = scores["mean_return"]
        totals = self._progress.totals
        due = (totals["env_steps"] // every_steps + 1) * every_steps
        while True:
            await self.committed.get(lambda _: totals["env_steps"] >= due)  # noqa: B023
            snapshot, steps = self._snapshot(), totals["env_steps"]
            due = (steps // every_steps + 1) * every_steps
            scores = score(await publisher.evaluate(snapshot.published))
            if not scores:
                log.warning("no episode of the evaluation could be scored")
                continue
            metrics.write({"env_steps": steps, "updates": snapshot.progress["updates"], "eval": scores})
            if scores["mean_return"] > best:
                best = scores["mean_return"]
                await self._save(snapshot, scores)

    def _snapshot(self) -> Snapshot:
        assert self.committed.value
        return Snapshot(*self.committed.value, self._progress.save())

    async def _save(self, snapshot: Snapshot, best: dict[str, float] | None) -> None:
        notes = checkpoints.Notes(snapshot.published.version, self._spaces, snapshot.progress, best)
        folder, keep = (self._run.best, 1) if best else (self._run.checkpoints, self._config.checkpoint.keep)

        async def write() -> None:
            async with self._saving:
                await asyncio.to_thread(lambda: checkpoints.save(folder, trees.flatten(snapshot.state), notes, keep))

        # Shielded, because the thread would write on anyway, and the final save must wait its turn.
        await asyncio.shield(write())
