"""The gateway's `RobotService`: authenticates outside robots, and passes their calls on to the collectors."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from headrace import rpc, serving
from headrace.run_feed import RunFeed
from headrace.serving import Context, until_draining
from headrace.v1 import robot_pb2 as pb
from headrace.v1 import robot_pb2_grpc
from headrace.waiting import first


class RobotRelay(robot_pb2_grpc.RobotServiceServicer):
    def __init__(self, feed: RunFeed, collector: grpc.aio.Channel, token: str | None, draining: asyncio.Event) -> None:
        self._feed, self._token, self._draining = feed, token, draining
        self._collector: Any = robot_pb2_grpc.RobotServiceStub(collector)

    async def Attend(self, request: pb.AttendRequest, context: Context) -> None:  # type: ignore[override]
        async def relay() -> None:
            await self._feed.settled()
            call = self._collector.Attend(request, wait_for_ready=True)
            try:
                async for rules in call:
                    await context.write(rules)
            finally:
                call.cancel()

        async with self._relaying(context):
            await first(self._feed.get(lambda run: run.ended), relay(), until_draining(self._draining))

    async def Decide(self, request: pb.DecideRequest, context: Context) -> pb.DecideResponse:
        async with self._relaying(context):
            response: pb.DecideResponse = await self._collector.Decide(request)
            return response

    async def Store(self, requests: AsyncIterator[pb.StoreRequest], context: Context) -> pb.StoreResponse:
        async with self._relaying(context):
            response: pb.StoreResponse = await self._collector.Store(requests)
            return response

    @asynccontextmanager
    async def _relaying(self, context: Context) -> AsyncIterator[None]:
        async with serving.statuses(context):
            serving.authenticate(context, self._token)
            try:
                yield
            except grpc.aio.AioRpcError as error:
                raise rpc.StatusError(error.code(), error.details()) from None
