"""The collector's gRPC service."""

import asyncio
import logging
from contextlib import closing, suppress
from functools import partial
from typing import Any

import grpc
import jax

from headrace import compilation, rpc, serving
from headrace.agent_config import AgentConfig
from headrace.chat_wire import ChatRemote
from headrace.configure import RunConfig
from headrace.errors import InputError
from headrace.play import REAL_TIME_RULE, Left, Remote
from headrace.realtime_config import RealtimeConfig
from headrace.run_feed import RunFeed
from headrace.services.collector import weights
from headrace.services.collector.leases import Leases
from headrace.services.collector.robot_service import RobotService
from headrace.services.collector.sessions import Segments
from headrace.services.collector.term import Dismissed, Workload
from headrace.serving import Context, until_draining
from headrace.v1 import play_pb2 as pb
from headrace.v1 import play_pb2_grpc, robot_pb2_grpc
from headrace.v1.buffer_pb2_grpc import BufferServiceStub
from headrace.v1.learner_pb2_grpc import LearnerServiceStub
from headrace.waiting import Latest, first, together

log = logging.getLogger(__name__)
_FLUSH_SECONDS = 3.0


class Collector(play_pb2_grpc.PlayServiceServicer):
    def __init__(self, buffer: Any, learner: Any, draining: asyncio.Event) -> None:
        self._learner, self._draining = learner, draining
        self.feed, self.leases = RunFeed(), Leases(buffer)
        self.robot_service = RobotService(self.feed, draining)
        self._workload: Latest[Workload] = Latest()
        self._compilations = compilation.Compilations()

    async def work(self, config: RunConfig) -> None:
        """Readies inference for this config, and keeps its weights fresh."""
        self._compilations.warm = False
        workload: Workload
        if isinstance(config, AgentConfig):
            from headrace.services.collector.groups import Groups  # a control run need not import a tokenizer

            workload = await asyncio.to_thread(Groups, config, self.leases, self._learner, self._counters)
        elif isinstance(config, RealtimeConfig):
            from headrace.services.collector.robots import Robots

            workload = robots = await asyncio.to_thread(Robots, config, self.leases.buffer, self.feed)
            self.robot_service.robots.set(robots)
            await robots.compile()
        else:
            spaces = await self.feed.spaces()
            workload = await asyncio.to_thread(Segments, config, spaces, self.leases, self._learner, self._counters)
        self._compilations.warm, term = True, workload.term
        log.info("inference is compiled, on %s", jax.devices()[0].device_kind)

        async def close_on_drain() -> None:
            await self._draining.wait()
            term.closing.set()

        self._workload.set(workload)
        try:
            await together(weights.follow(self._learner, term.engine, term.newest), close_on_drain(), workload.work())
        finally:
            self._workload.set(None)
            self.robot_service.robots.set(None)
            term.over = True
            term.closing.set()

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        async with serving.statuses(context):
            description: pb.DescribeResponse = await first(self.feed.describe(), until_draining(self._draining))
            return description

    async def Play(self, requests: Any, context: Context) -> None:  # type: ignore[override]
        async with serving.statuses(context):
            try:
                with suppress(Left):
                    await self._play(context)
            except Dismissed:
                if not self.feed.ended:
                    raise rpc.StatusError(grpc.StatusCode.UNAVAILABLE, "reconnect") from None

    async def _play(self, context: Context) -> None:
        async def end() -> None:
            await self.feed.get(lambda run: run.ended)
            raise Dismissed

        run = await first(until_draining(self._draining), self.feed.get())
        if isinstance(run.config, RealtimeConfig):
            raise InputError(REAL_TIME_RULE)
        accept = ChatRemote.accept if isinstance(run.config, AgentConfig) else Remote.accept
        with closing(await accept(context, run.config.env.step_timeout)) as remote:
            workload = await first(remote.interruption(), end(), until_draining(self._draining), self._workload.get())
            await workload.serve(remote)

    def _counters(self) -> dict[str, int]:
        compilations, self._compilations.count = self._compilations.count, 0
        return {"compilations_after_warm_up": compilations} if compilations else {}


async def serve(draining: asyncio.Event, *, listen: str, buffer: str, learner: str) -> None:
    """Runs a collector until `draining` is set and its streams have finished their segments."""
    compilation.use_persistent_cache()
    # Each result is needed at once, so handing the work to another thread would only add a delay.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    async with rpc.channel(buffer) as buffer_channel, rpc.channel(learner) as learner_channel:
        buffer_stub: Any = BufferServiceStub(buffer_channel)
        collector = Collector(buffer_stub, LearnerServiceStub(learner_channel), draining)
        services = {
            "PlayService": partial(play_pb2_grpc.add_PlayServiceServicer_to_server, collector),
            "RobotService": partial(robot_pb2_grpc.add_RobotServiceServicer_to_server, collector.robot_service),
        }

        async def front() -> None:
            async with serving.listening(listen, services):
                await draining.wait()
            await collector.leases.flush(_FLUSH_SECONDS)

        feed = collector.feed
        await first(front(), feed.follow(buffer_stub), feed.while_running(collector.work), collector.leases.renew())
