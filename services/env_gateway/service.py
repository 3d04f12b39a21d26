"""The gateway's gRPC service: relays outside environments, beside the hosted ones."""

import asyncio
from contextlib import closing, suppress
from functools import partial
from typing import Any

from headrace import rpc, serving
from headrace.agent_config import AgentConfig
from headrace.chat_wire import ChatRemote
from headrace.config import Config
from headrace.errors import InputError
from headrace.play import REAL_TIME_RULE, Left, Player, Remote
from headrace.realtime_config import RealtimeConfig
from headrace.services.env_gateway.hosted import Hosted
from headrace.services.env_gateway.robot_relay import RobotRelay
from headrace.serving import Context, until_draining
from headrace.v1 import play_pb2 as pb
from headrace.v1 import play_pb2_grpc, robot_pb2_grpc
from headrace.v1.buffer_pb2_grpc import BufferServiceStub
from headrace.waiting import cancel, first, together


class Gateway(play_pb2_grpc.PlayServiceServicer):
    def __init__(self, hosted: Hosted, token: str | None, draining: asyncio.Event) -> None:
        self._hosted, self._token, self._draining = hosted, token, draining
        self._feed, self._collector = hosted.feed, hosted.collector

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        async with serving.statuses(context):
            serving.authenticate(context, self._token)
            description: pb.DescribeResponse = await first(self._feed.describe(), until_draining(self._draining))
            return description

    async def Play(self, requests: Any, context: Context) -> None:  # type: ignore[override]
        async with serving.statuses(context):
            serving.authenticate(context, self._token)
            config = (await first(self._feed.settled(), until_draining(self._draining))).config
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
            tasks = await first(until_draining(self._draining), self._hosted.tasks.get())
            await relay(remote, self._collector, tasks, self._draining)

        await first(self._feed.get(lambda run: run.ended), relay_with_tasks())

    async def _relay(self, config: Config, remote: Remote) -> None:
        if remote.slots > config.batch_items:
            raise InputError(
                f"a stream may have {config.batch_items} slots in this run, not {remote.slots}: open several"
            )
        if self._feed.value and self._feed.value.spaces:
            self._feed.value.spaces.require_same(remote.spaces)
        placement = pb.Placement(
            first_slot=await self._hosted.join(config, remote.spaces, remote.slots), role=pb.ROLE_OUTSIDE
        )
        player = Player(remote.spaces, remote.observation, remote.tally, remote.step, placement)
        ended = self._feed.get(lambda run: run.ended)
        reason = asyncio.ensure_future(first(remote.interruption(), ended, until_draining(self._draining)))
        reason.add_done_callback(lambda _: player.leaving.set())
        try:
            await player.play(self._collector)
            if reason.done() and not self._feed.ended:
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
        hosted = Hosted(buffer_stub, collector, draining)
        gateway = Gateway(hosted, token, draining)
        if http:
            from headrace.services.env_gateway.endpoint import Endpoint

            hosted.endpoint = Endpoint(hosted.feed, partial(serving.authorised, token), draining)
        robots = RobotRelay(hosted.feed, hosted.collector, token, draining)
        services = {
            "PlayService": partial(play_pb2_grpc.add_PlayServiceServicer_to_server, gateway),
            "RobotService": partial(robot_pb2_grpc.add_RobotServiceServicer_to_server, robots),
        }

        async def front() -> None:
            async with serving.listening(listen, services, rpc.OUTSIDE_MESSAGE_BYTES):
                await draining.wait()

        async def http_front() -> None:
            if http and hosted.endpoint:
                await hosted.endpoint.listen(http)

        async def hosted_drain() -> None:
            await draining.wait()
            await first(hosted.playing.get(lambda playing: not playing), asyncio.sleep(serving.DRAIN_SECONDS))

        async with hosted.collector:
            feed = hosted.feed
            await first(
                together(front(), http_front(), hosted_drain()),
                feed.follow(buffer_stub),
                feed.while_running(hosted.host),
            )
