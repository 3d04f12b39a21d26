"""The gateway's gRPC service: starts the hosted environments, and relays outside ones."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from contextlib import closing, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace import envs, rpc, segment, serving
from headrace.agent_config import AgentConfig
from headrace.chat_wire import ChatRemote
from headrace.config import Config
from headrace.configure import RunConfig
from headrace.envs.gymnasium_slots import GymnasiumSlots
from headrace.errors import InputError, die
from headrace.play import REAL_TIME_RULE, Left, Player, Remote
from headrace.realtime_config import RealtimeConfig
from headrace.run_feed import RunFeed
from headrace.services.env_gateway import layout, worker
from headrace.services.env_gateway.guard import Watchdog
from headrace.services.env_gateway.hosting import host
from headrace.services.env_gateway.robot_relay import RobotRelay
from headrace.serving import Context, until_draining
from headrace.spaces import Spaces
from headrace.v1 import play_pb2 as pb
from headrace.v1 import play_pb2_grpc, robot_pb2_grpc
from headrace.v1.buffer_pb2 import JoinRequest
from headrace.v1.buffer_pb2_grpc import BufferServiceStub
from headrace.waiting import Latest, cancel, first, together

if TYPE_CHECKING:
    from headrace.agents.tasks import Tasks
    from headrace.services.env_gateway.endpoint import Endpoint

log = logging.getLogger(__name__)
_TRIAL_SLOTS = 64


class Gateway(play_pb2_grpc.PlayServiceServicer):
    def __init__(self, buffer: Any, collector: str, token: str | None, draining: asyncio.Event) -> None:
        self._buffer, self._token, self._draining = buffer, token, draining
        self._collector_address, self.collector = collector, rpc.channel(collector)
        self._watchdog = Watchdog(die)
        self.feed = RunFeed()
        self.playing: Latest[bool] = Latest()
        self.playing.set(False)
        self._tasks: Latest[Tasks] = Latest()
        self.endpoint: Endpoint | None = None

    async def host(self, config: RunConfig) -> None:
        """Hosts the configured environment, if there is one, until the run ends or the gateway drains."""
        if isinstance(config, AgentConfig):
            await self._host_agents(config)
        elif isinstance(config, RealtimeConfig):
            from headrace.services.env_gateway import robot_hosting

            if config.env.id:
                await robot_hosting.host(config, self.feed, self._buffer, self._collector_address, self._draining)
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
            self._tasks.set(tasks)
            try:
                await together(
                    self._play(jobs),
                    self.endpoint.serve(config, tasks, self.collector) if self.endpoint else asyncio.Future(),
                )
            finally:
                self._tasks.set(None)

    async def _host_control(self, config: Config) -> None:
        spaces, cost = await asyncio.to_thread(self._try_out, config)
        first_slot = await self._join(config, spaces, config.env.count)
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

    async def _join(self, config: Config, spaces: Spaces, slots: int) -> int:
        """Checks the spaces against the run's, and returns the number of the first of the new slots."""
        segment.require_fit(config, spaces)
        joined = await rpc.call(self._buffer.Join, JoinRequest(spaces=spaces.to_proto(), slots=slots))
        Spaces.from_proto(joined.spaces).require_same(spaces)
        return int(joined.first_slot)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        async with serving.statuses(context):
            serving.authenticate(context, self._token)
            description: pb.DescribeResponse = await first(self.feed.describe(), until_draining(self._draining))
            return description

    async def Play(self, requests: Any, context: Context) -> None:  # type: ignore[override]
        async with serving.statuses(context):
            serving.authenticate(context, self._token)
            config = (await first(self.feed.settled(), until_draining(self._draining))).config
            if isinstance(config, RealtimeConfig):
                raise InputError(REAL_TIME_RULE)
            with suppress(Left):
                if isinstance(config, AgentConfig):
                    await self._relay_chat(await ChatRemote.accept(context, config.env.step_timeout))
                else:
                    with closing(await Remote.accept(context, config.env.step_timeout)) as remote:
                        await self._relay(config, remote)

    async def _relay_chat(self, remote: ChatRemote) -> None:
        from headrace.services.env_gateway.chat_relay import relay

        async def relay_with_tasks() -> None:
            tasks = await first(until_draining(self._draining), self._tasks.get())
            await relay(remote, self.collector, tasks, self._draining)

        await first(self.feed.get(lambda run: run.ended), relay_with_tasks())

    async def _relay(self, config: Config, remote: Remote) -> None:
        if remote.slots > config.batch_items:
            raise InputError(
                f"a stream may have {config.batch_items} slots in this run, not {remote.slots}: open several"
            )
        if self.feed.value and self.feed.value.spaces:
            self.feed.value.spaces.require_same(remote.spaces)
        placement = pb.Placement(first_slot=await self._join(config, remote.spaces, remote.slots), role=pb.ROLE_OUTSIDE)
        player = Player(remote.spaces, remote.observation, remote.tally, remote.step, placement)
        ended = self.feed.get(lambda run: run.ended)
        reason = asyncio.ensure_future(first(remote.interruption(), ended, until_draining(self._draining)))
        reason.add_done_callback(lambda _: player.leaving.set())
        try:
            await player.play(self.collector)
            if reason.done() and not self.feed.ended:
                reason.result()
        finally:
            await cancel(reason)


async def serve(
    draining: asyncio.Event, *, listen: str, http: str | None, buffer: str, collector: str, token: str | None
) -> None:
    """Runs a gateway until `draining` is set and its streams have finished their segments or episodes."""
    for address in filter(None, [listen, http]):
        serving.require_token(address, token, "a gateway")
    async with rpc.channel(buffer) as buffer_channel:
        buffer_stub: Any = BufferServiceStub(buffer_channel)
        gateway = Gateway(buffer_stub, collector, token, draining)
        if http:
            from headrace.services.env_gateway.endpoint import Endpoint

            gateway.endpoint = Endpoint(gateway.feed, partial(serving.authorised, token), draining)
        robots = RobotRelay(gateway.feed, gateway.collector, token, draining)
        services = {
            "PlayService": partial(play_pb2_grpc.add_PlayServiceServicer_to_server, gateway),
            "RobotService": partial(robot_pb2_grpc.add_RobotServiceServicer_to_server, robots),
        }

        async def front() -> None:
            async with serving.listening(listen, services, rpc.OUTSIDE_MESSAGE_BYTES):
                await draining.wait()

        async def http_front() -> None:
            if http and gateway.endpoint:
                await gateway.endpoint.listen(http)

        async def hosted_drain() -> None:
            await draining.wait()
            await first(gateway.playing.get(lambda playing: not playing), asyncio.sleep(serving.DRAIN_SECONDS))

        async with gateway.collector:
            feed = gateway.feed
            await first(
                together(front(), http_front(), hosted_drain()),
                feed.follow(buffer_stub),
                feed.while_running(gateway.host),
            )
