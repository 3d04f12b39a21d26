"""The collector's `RobotService`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any

import grpc

from headrace import rpc, serving
from headrace.errors import InputError
from headrace.realtime_config import RealtimeConfig
from headrace.run_feed import RunFeed
from headrace.serving import Context, until_draining
from headrace.v1 import robot_pb2 as pb
from headrace.v1 import robot_pb2_grpc
from headrace.waiting import Latest, first

if TYPE_CHECKING:
    from headrace.services.collector.robots import Robots


class RobotService(robot_pb2_grpc.RobotServiceServicer):
    def __init__(self, feed: RunFeed, draining: asyncio.Event) -> None:
        self._feed, self._draining = feed, draining
        self.robots: Latest[Robots] = Latest()

    async def Attend(self, request: pb.AttendRequest, context: Context) -> None:  # type: ignore[override]
        async def attend(robots: "Robots") -> None:
            await robots.attend(request)
            await context.write(robots.rules)
            await asyncio.Future()

        async with serving.statuses(context):
            await first(self._feed.get(lambda run: run.ended), self._with_robots(attend))

    async def Decide(self, request: pb.DecideRequest, context: Context) -> pb.DecideResponse:
        async with serving.statuses(context):
            response: pb.DecideResponse = await self._unless_ended(lambda robots: robots.decide(request))
            return response

    async def Store(self, requests: AsyncIterator[pb.StoreRequest], context: Context) -> pb.StoreResponse:
        async with serving.statuses(context):
            await self._unless_ended(lambda robots: robots.store(requests))
            return pb.StoreResponse()

    async def _unless_ended(self, work: Callable[["Robots"], Coroutine[Any, Any, Any]]) -> Any:
        async def end() -> None:
            await self._feed.get(lambda run: run.ended)
            raise rpc.StatusError(grpc.StatusCode.FAILED_PRECONDITION, "the run has ended")

        return await first(end(), self._with_robots(work))

    async def _with_robots(self, work: Callable[["Robots"], Coroutine[Any, Any, Any]]) -> Any:
        """Sends the caller to another replica, or back to this one, if it drains or the run's config changes."""

        async def attempt() -> Any:
            if not isinstance((await self._feed.get()).config, RealtimeConfig):
                raise InputError("the run is not in real time: call PlayService")
            robots = await self.robots.get()
            return await first(work(robots), until_draining(robots.term.closing))

        return await first(attempt(), until_draining(self._draining))
