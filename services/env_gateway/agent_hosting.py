"""Playing one process's share of an agent run's hosted episodes."""

import asyncio
import logging
import math

import grpc

from headrace.agent_config import AgentConfig
from headrace.agents.world import World
from headrace.chat import NO_ROOM, NO_TASK, SCORED, Ending, Task
from headrace.chat_link import Episode, Link
from headrace.errors import HeadraceError
from headrace.services.env_gateway.layout import Share
from headrace.waiting import together

log = logging.getLogger(__name__)

_STREAM_EPISODES = 256
_TRIAL_GROUPS = 8
_BACK_OFF_SECONDS = 1.0
_MAX_EVALUATION_SLOTS = 64


def plan(config: AgentConfig) -> list[Share]:
    """One share for each worker process, or one for the gateway itself. A stream stays with one collector."""
    count, processes = config.env.count, max(min(config.env.workers, config.env.count), 1)
    streams = min(count, max(math.ceil(count / _STREAM_EPISODES), config.local.collectors, processes))
    widths = [len(range(first, count, streams)) for first in range(streams)]
    return [Share(0, widths[first::processes]) for first in range(processes if count else 0)]


def evaluation_share(config: AgentConfig) -> Share:
    return Share(0, [min(config.eval.episodes, _MAX_EVALUATION_SLOTS)], evaluation=True)


async def host(world: World, share: Share, collector: grpc.aio.Channel, leaving: asyncio.Event) -> None:
    """Plays until cancelled, or until `leaving` is set and each episode has finished."""
    player = _Player(world, share.evaluation)
    links = [Link(collector, hosted=True, evaluation=share.evaluation) for _ in share.widths]
    await together(
        *(link.keep_playing(player.play, width, leaving) for link, width in zip(links, share.widths, strict=True))
    )


class _Player:
    """One failure costs only its episode. But if the first few groups all fail throughout, nothing works."""

    def __init__(self, world: World, evaluation: bool) -> None:
        self._world, self._evaluation = world, evaluation
        self._trials = _TRIAL_GROUPS * world.config.algorithm.group_size
        self._begun = self._failed_trials = self._failed_in_a_row = 0
        self._task: tuple[int, asyncio.Future[Task]] | None = None

    async def play(self, episode: Episode) -> Ending:
        if self._evaluation and episode.group >= (self._world.held_out_count or math.inf):
            return Ending("failed", cause="there are no more held-out tasks")
        if self._failed_in_a_row > self._trials:
            await asyncio.sleep(_BACK_OFF_SECONDS)
        trial, self._begun = self._begun < self._trials, self._begun + 1
        ending = await episode.guard(self._play(episode))
        if ending.status in SCORED and not episode.turns:
            ending = Ending("failed", cause=NO_ROOM)
        self._failed_in_a_row = 0 if ending.status in SCORED else self._failed_in_a_row + 1
        self._failed_trials += trial and ending.status not in SCORED
        if self._failed_trials == self._trials and not self._evaluation:
            log.error("%s\n%s", ending.cause, ending.detail)
            last_line = "".join(f": {line}" for line in ending.detail.strip().splitlines()[-1:])
            raise HeadraceError(
                f"each of the first {self._trials} episodes failed, the last as {ending.cause}{last_line:.300}"
            )
        return ending

    async def _play(self, episode: Episode) -> Ending:
        if not self._task or self._task[0] != episode.group:  # a group's members come one after another
            self._task = episode.group, asyncio.ensure_future(self._world.task(episode.group, self._evaluation))
        try:
            task = await asyncio.shield(self._task[1])
        except HeadraceError as error:
            return Ending("failed", cause=NO_TASK, detail=str(error))
        return await self._world.play(task, episode.ask)
