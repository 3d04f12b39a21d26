"""Starting a gateway's own environments, for whichever kind of run it is."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from contextlib import closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace import envs, rpc, segment
from headrace.agent_config import AgentConfig
from headrace.config import Config
from headrace.configure import RunConfig
from headrace.envs.gymnasium_slots import GymnasiumSlots
from headrace.errors import die
from headrace.realtime_config import RealtimeConfig
from headrace.run_feed import RunFeed
from headrace.services.env_gateway import layout, worker
from headrace.services.env_gateway.guard import Watchdog
from headrace.services.env_gateway.hosting import host
from headrace.spaces import Spaces
from headrace.v1.buffer_pb2 import JoinRequest
from headrace.waiting import Latest, together

if TYPE_CHECKING:
    from headrace.agents.tasks import Tasks
    from headrace.services.env_gateway.endpoint import Endpoint

log = logging.getLogger(__name__)
_TRIAL_SLOTS = 64


class Hosted:
    def __init__(self, buffer: Any, collector: str, draining: asyncio.Event) -> None:
        self._buffer, self._draining = buffer, draining
        self._collector_address, self.collector = collector, rpc.channel(collector)
        self._watchdog = Watchdog(die)
        self.feed = RunFeed()
        self.playing: Latest[bool] = Latest()
        self.playing.set(False)
        self.tasks: Latest[Tasks] = Latest()
        self.endpoint: Endpoint | None = None

    async def host(self, config: RunConfig) -> None:
        """Hosts the configured environment, if there is one, until the run ends or the gateway drains."""
        if isinstance(config, AgentConfig):
            await self._host_agents(config)
        elif isinstance(config, RealtimeConfig):
            from headrace.services.env_gateway import robot_hosting

            if config.env.id:
                await self._play(
                    [robot_hosting.host(config, self.feed, self._buffer, self._collector_address, self._draining)]
                )
        elif config.env.id:
            await self._host_control(config)

    async def _host_agents(self, config: AgentConfig) -> None:
        from headrace.agents.tasks import Tasks
        from headrace.agents.world import open_world
        from headrace.services.env_gateway import agent_hosting

        shares = agent_hosting.plan(config)
        away, here = (shares, []) if config.env.workers else ([], shares)
        here += [agent_hosting.evaluation_share(config)] if config.eval.every_steps else []
        async with open_world(config) if here or away else nullcontext() as world:
            tasks = world.tasks if world else await asyncio.to_thread(Tasks, config)
            jobs = [worker.supervise(config, share, self._collector_address, self._draining) for share in away]
            jobs += [agent_hosting.host(world, share, self.collector, self._draining) for share in here if world]
            self.tasks.set(tasks)
            try:
                await together(
                    self._play(jobs),
                    self.endpoint.serve(config, tasks, self.collector) if self.endpoint else asyncio.Future(),
                )
            finally:
                self.tasks.set(None)

    async def _host_control(self, config: Config) -> None:
        spaces, cost = await asyncio.to_thread(self._try_out, config)
        first_slot = await self.join(config, spaces, config.env.count)
        jobs: list[Awaitable[None]] = []
        supervise = partial(worker.supervise, config, collector=self._collector_address, leaving=self._draining)
        if config.env.count:
            shares, in_workers = layout.plan(config, cost, first_slot, envs.usable_cores())
            log.info("%s: %s, in %d workers: %s", config.env.id, cost, len(shares) * in_workers, shares)
            here = partial(host, config, collector=self.collector, leaving=self._draining, watchdog=self._watchdog)
            jobs += [supervise(share) if in_workers else here(share) for share in shares]
        if config.eval.every_steps:
            jobs.append(supervise(layout.Share(0, [config.eval.episodes], cost.waits, evaluation=True)))
        await self._play(jobs)

    async def _play(self, jobs: Sequence[Awaitable[None]]) -> None:
        self.playing.set(True)
        try:
            await together(*jobs)
        finally:
            self.playing.set(False)

    def _try_out(self, config: Config) -> tuple[Spaces, layout.Cost]:
        factory, counts = envs.factory_of(config.env), []

        def make() -> envs.Slots:
            # A task's work in Python is for the whole batch, so one slot alone would seem ten times as dear.
            counts.append(_TRIAL_SLOTS if isinstance(env := factory(), envs.Batchable) else 1)
            return envs.slots(lambda: env, counts[0])

        with closing(self._watchdog.guard(make, 1, config.env.step_timeout)) as trial:
            return trial.spaces, layout.measure(trial, counts[0], batched=not isinstance(trial.slots, GymnasiumSlots))

    async def join(self, config: Config, spaces: Spaces, slots: int) -> int:
        """Checks the spaces against the run's, and returns the number of the first of the new slots."""
        segment.require_fit(config, spaces)
        joined = await rpc.call(self._buffer.Join, JoinRequest(spaces=spaces.to_proto(), slots=slots))
        Spaces.from_proto(joined.spaces).require_same(spaces)
        return int(joined.first_slot)
