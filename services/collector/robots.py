"""A collector's real-time workload: chunks for robots, and their episodes for the buffer."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc
import numpy as np

from headrace import codec, compilation, rpc
from headrace.chunks import recording
from headrace.chunks.base import BasePolicy
from headrace.chunks.policy import ChunkPolicy, greeted, rules
from headrace.chunks.shapes import Shapes
from headrace.errors import InputError
from headrace.play import REAL_TIME_RULE
from headrace.realtime_config import RealtimeConfig
from headrace.run_feed import RunFeed
from headrace.services.collector.term import Policy, Term
from headrace.spaces import Spaces
from headrace.v1 import robot_pb2 as pb
from headrace.v1.buffer_pb2 import DepositRequest, JoinRequest

T = TypeVar("T")


class Robots:
    """It keeps nothing about an episode, so any collector can answer any call."""

    def __init__(self, config: RealtimeConfig, buffer: Any, feed: RunFeed) -> None:
        """This loads the base, so call it in a thread."""
        compilation.choose_cpu_threads(small=True)
        self._config, self._buffer, self._feed, self._base = config, buffer, feed, BasePolicy(config)
        self._thread = ThreadPoolExecutor(1, "base")  # a user's policy need not be thread-safe
        self.rules, self.term = rules(config, stores=True), Term(config, self)

    async def compile(self) -> None:
        """Waits until the first robot has given the run its spaces."""
        shapes = Shapes(await self._feed.spaces())
        self._policy = await self._in_turn(lambda: ChunkPolicy(self._config, shapes, self._base))

    def load(self, version: int, weights: bytes) -> Policy:
        return Policy(version, self._policy.on_device(codec.loads(weights)))

    async def work(self) -> None:
        """Each call does its own."""

    async def serve(self, remote: Any) -> None:
        raise InputError(REAL_TIME_RULE)

    async def attend(self, greeting: pb.AttendRequest) -> None:
        """Returns once a chunk for this robot would come at full speed."""
        shapes, timing = greeted(self._config, greeting), self._config.timing
        if not (spaces := self._feed.value and self._feed.value.spaces):
            still = np.zeros((timing.window, shapes.width), np.float32)
            try:
                proposal = await self._in_turn(self._base, shapes.blank(), still, shapes.width)
            except rpc.StatusError as error:  # it has never worked, so waiting is unlikely to help
                raise InputError(str(error)) from None
            ours = Shapes.of(shapes.robot, proposal.token.size)
            recording.require_fit(ours, timing.window, self.rules.max_windows)
            joined = await rpc.call(self._buffer.Join, JoinRequest(spaces=ours.spaces.to_proto()))
            spaces = Spaces.from_proto(joined.spaces)
        Shapes(spaces).robot.require_same(shapes.robot)
        recording.require_fit(Shapes(spaces), timing.window, self.rules.max_windows)
        await self.term.newest.get()

    async def decide(self, request: pb.DecideRequest) -> pb.DecideResponse:
        version, weights = await self.term.newest.get()
        return await self._in_turn(lambda: self._policy.decide(weights, version, request, explore=True))

    async def store(self, requests: AsyncIterator[pb.StoreRequest]) -> None:
        message, size, request = pb.Recording(), 0, pb.StoreRequest()
        async for request in requests:
            if (size := size + request.ByteSize()) > recording.MAX_BYTES:
                raise rpc.StatusError(grpc.StatusCode.RESOURCE_EXHAUSTED, "an episode may take 500 MB")
            message.MergeFrom(request.piece)
        if not request.last:  # a relay cannot tell a caller that died from one that finished
            raise rpc.unavailable("the episode was cut off: its last request must say that it is")
        version, policy = (await self.term.newest.get()).version, self._policy
        episode = await asyncio.to_thread(recording.read, message, policy.terms, policy.shapes)
        for window, observation, issued in zip(message.windows, episode.observations, episode.issued, strict=True):
            if not window.HasField("proposal"):
                policy.write(window.proposal, await self._in_turn(policy.propose, observation, issued), version)
        block = await asyncio.to_thread(message.SerializeToString)
        due = await rpc.call(self._buffer.Deposit, DepositRequest(key=message.episode, block=block))
        if request.paced:
            await self.term.hold(due.version - self._config.algorithm.max_staleness)

    async def _in_turn(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
