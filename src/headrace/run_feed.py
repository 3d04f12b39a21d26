"""How a service learns about the run: from the buffer, where the learner registered it."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from headrace import configure, rpc
from headrace.agent_config import AgentConfig
from headrace.configure import RunConfig
from headrace.realtime_config import RealtimeConfig
from headrace.spaces import Spaces
from headrace.v1.buffer_pb2 import WatchRunRequest
from headrace.v1.play_pb2 import ChatLimits, DescribeResponse
from headrace.waiting import Latest, first

if TYPE_CHECKING:
    from headrace.v1.buffer_pb2_grpc import BufferServiceAsyncStub


@dataclass(frozen=True)
class Run:
    config: RunConfig
    spaces: Spaces | None
    ended: bool


class RunFeed(Latest[Run]):
    """The run as the buffer last described it, while `follow` runs."""

    async def follow(self, buffer: "BufferServiceAsyncStub") -> None:
        async def watch() -> None:
            async for message in buffer.WatchRun(WatchRunRequest(), wait_for_ready=True):
                spaces = Spaces.from_proto(message.spaces) if message.HasField("spaces") else None
                self.set(Run(configure.from_json(message.config), spaces, message.ended))

        while True:
            await rpc.retrying(watch)

    async def spaces(self) -> Spaces:
        spaces = (await self.get(lambda run: run.spaces)).spaces
        assert spaces
        return spaces

    async def settled(self) -> Run:
        """Waits until an outside caller could not set the spaces of a run that has an environment of its own."""
        return await self.get(lambda run: run.spaces or isinstance(run.config, AgentConfig) or not run.config.env.id)

    @property
    def ended(self) -> bool:
        return self.value is not None and self.value.ended

    async def describe(self) -> DescribeResponse:
        run = await self.get()
        if isinstance(config := run.config, AgentConfig):
            limits = ChatLimits(
                group_size=config.algorithm.group_size,
                max_turns=config.agent.max_turns,
                step_timeout=config.env.step_timeout,
                system=config.agent.system or "",
            )
            return DescribeResponse(chat=limits)
        if isinstance(config, RealtimeConfig):
            return DescribeResponse(real_time=True)
        spaces = run.spaces.to_proto() if run.spaces else None
        return DescribeResponse(max_slots=config.batch_items, segment_steps=config.segment_steps, spaces=spaces)

    async def while_running(self, work: Callable[[RunConfig], Coroutine[Any, Any, None]]) -> None:
        """Keeps `work` going. It is cancelled when the run ends or changes its config, and restarted as needed."""

        async def keep(config: RunConfig) -> None:
            await work(config)
            await asyncio.Future()

        async def outdated(config: RunConfig) -> None:
            await self.get(lambda run: run.ended or run.config.model_dump_json() != config.model_dump_json())

        while True:
            config = (await self.get(lambda run: not run.ended)).config
            await first(keep(config), outdated(config))
