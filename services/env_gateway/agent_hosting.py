"""Playing one process's share of an agent run's hosted episodes."""

import asyncio
import math

import grpc

from headrace.agent_config import AgentConfig
from headrace.agents.world import World
from headrace.chat import NO_TASK, Ending, Task
from headrace.chat_link import Episode, Link
from headrace.errors import HeadraceError
from headrace.failures import FailureWatch
from headrace.services.env_gateway.layout import Share
from headrace.waiting import together

_STREAM_EPISODES = 256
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
    config, made = world.config, dict[int, asyncio.Future[Task]]()

    async def play(episode: Episode) -> Ending:
        nonlocal made
        if share.evaluation and episode.group >= (world.held_out_count or math.inf):
            return Ending("failed", cause="there are no more held-out tasks")
        if episode.group not in made:  # a group's members come one after another
            made = {episode.group: asyncio.ensure_future(world.task(episode.group, share.evaluation))}
        try:
            task = await asyncio.shield(made[episode.group])
        except HeadraceError as error:
            return Ending("failed", cause=NO_TASK, detail=str(error))
        return await world.play(task, episode.ask)

    watch = FailureWatch(play, config.algorithm.group_size, strict=not share.evaluation)
    links = [Link(collector, hosted=True, evaluation=share.evaluation) for _ in share.widths]
    await together(
        *(link.keep_playing(watch.play, width, leaving) for link, width in zip(links, share.widths, strict=True))
    )
