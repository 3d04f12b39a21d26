"""A collector's real-time workload: chunks for robots, and their episodes for the buffer."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import grpc
import numpy as np

from headrace import codec, compilation, rpc
from headrace.chunks import recording
from headrace.chunks.base import BasePolicy
from headrace.chunks.policy import ChunkPolicy, greeted, rules
from headrace.chunks.shapes import Shapes
from headrace.chunks.turns import Turns
from headrace.errors import HeadraceError, InputError
from headrace.play import REAL_TIME_RULE
from headrace.realtime_config import RealtimeConfig
from headrace.run_feed import RunFeed
from headrace.services.collector.term import Policy, Term
from headrace.spaces import Spaces
from headrace.v1 import robot_pb2 as pb
from headrace.v1.buffer_pb2 import DepositRequest, JoinRequest

log = logging.getLogger(__name__)
_SPARE_SECONDS = 20.0


class Robots:
    """It keeps nothing about an episode, so any collector can answer any call."""

    def __init__(self, config: RealtimeConfig, buffer: Any, feed: RunFeed) -> None:
        """This loads the base, so call it in a thread."""
        compilation.choose_cpu_threads(small=True)
        self._config, self._buffer, self._feed, self._base = config, buffer, feed, BasePolicy(config)
        self._turns, self._complaint = Turns(config.timing), ""
        self.rules, self.term = rules(config, stores=True), Term(config, self)

    async def compile(self) -> None:
        """Waits until the first robot has given the run its spaces."""
        shapes = Shapes(await self._feed.spaces())
        self._policy = await self._turns.run(lambda: ChunkPolicy(self._config, shapes, self._base))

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
                proposal = await self._turns.run(self._base, shapes.blank(), still, shapes.width)
            except rpc.StatusError as error:  # it has never worked, so waiting is unlikely to help
                raise InputError(str(error)) from None
            ours = Shapes.of(shapes.robot, proposal.token.size)
            recording.require_fit(ours, timing.window, self.rules.max_windows)
            joined = await rpc.call(self._buffer.Join, JoinRequest(spaces=ours.spaces.to_proto()))
            spaces = Spaces.from_proto(joined.spaces)
        Shapes(spaces).require_robot(shapes)
        recording.require_fit(Shapes(spaces), timing.window, self.rules.max_windows)
        await self.term.newest.get()

    async def decide(self, request: pb.DecideRequest) -> pb.DecideResponse:
        version, weights = await self.term.newest.get()
        with self._logging():
            return await self._turns.decide(
                request.episode, partial(self._policy.decide, weights, version, request, True)
            )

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
        await self._propose_again(episode, version)
        block = await asyncio.to_thread(message.SerializeToString)
        due = await rpc.call(self._buffer.Deposit, DepositRequest(key=message.episode, block=block))
        if request.paced:
            await self.term.hold(due.version - self._config.algorithm.max_staleness)

    async def _propose_again(self, episode: recording.Recorded, version: int) -> None:
        """Fills in the proposals that the robot never got. Any that cannot be had only cost the rows that need them."""
        policy, deadline = self._policy, time.monotonic() + _SPARE_SECONDS
        for window, seen, issued in zip(episode.message.windows, episode.observations, episode.issued, strict=True):
            if window.HasField("proposal"):
                continue
            while not self._turns.spare and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            if time.monotonic() >= deadline:
                return
            with suppress(HeadraceError), self._logging():
                policy.write(window.proposal, await self._turns.run(policy.propose, seen, issued), version)

    @contextmanager
    def _logging(self) -> Iterator[None]:
        """A robot takes a failed chunk for a late one, so this is where the cause is told."""
        try:
            yield
        except HeadraceError as error:
            if str(error) != self._complaint:
                self._complaint = str(error)
                log.warning("no chunk: %s", error)
            raise
