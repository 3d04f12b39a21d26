"""The collector's loop: what happens on one `Play` stream."""

import asyncio
import time
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

import grpc
import numpy as np

from headrace import rpc
from headrace.config import Config
from headrace.episodes import FirstEpisodes
from headrace.play import Remote
from headrace.segment import Recorder
from headrace.services.collector import weights
from headrace.services.collector.engine import Engine, Policy
from headrace.services.collector.leases import Lease, Leases
from headrace.v1.buffer_pb2 import PutRequest, PutResponse
from headrace.v1.learner_pb2 import EvaluateRequest
from headrace.v1.play_pb2 import ROLE_HOSTED, Episode
from headrace.waiting import Latest, first

if TYPE_CHECKING:
    from headrace.v1.learner_pb2_grpc import LearnerServiceAsyncStub

# An open stream never moves, so each is asked to reconnect this often, for new collectors to get a share.
_STREAM_SECONDS = 60.0


class Dismissed(Exception):
    """This collector is done with the stream."""


@dataclass
class Term:
    """What streams share for as long as the run goes on with one config."""

    config: Config
    engine: Engine
    newest: Latest[Policy] = field(default_factory=Latest)
    over: bool = False
    """Streams stop at their next step."""
    closing: asyncio.Event = field(default_factory=asyncio.Event)
    """Streams stop once their segment is complete."""


class Session:
    """Each method ends by raising `Dismissed`, or `Left` if the environment goes first."""

    def __init__(self, remote: Remote, term: Term) -> None:
        self._remote, self._term = remote, term
        self._first_slot, self._step = remote.placement.first_slot, remote.placement.step
        self._slots = (self._first_slot + np.arange(remote.slots)).astype(np.uint32)
        self._episodes: list[Episode] = []

    async def train(self, leases: Leases, counters: Callable[[], dict[str, int]]) -> None:
        """Turns steps into items: wait for a lease, play a segment, put it, and again."""
        producer, opened = uuid.uuid4().hex, time.monotonic()
        lockstep = self._term.config.lockstep and self._remote.placement.role == ROLE_HOSTED
        put: asyncio.Task[PutResponse] | None = None
        played = -1
        try:
            for sequence in count():
                if time.monotonic() - opened > _STREAM_SECONDS and not lockstep:
                    raise Dismissed
                if lockstep and put and (await asyncio.shield(put)).stored:
                    await self._pause(self._hold(played + 1))  # or a quick stream would take a slow one's turn
                with leases.hold(producer, sequence) as lease:
                    await self._pause(self._admit(leases, lease))
                    if not (segment := await self._play_segment(lease)):
                        continue
                    played = min(segment.versions)
                    request = PutRequest(
                        version=played, block=segment.block(), episodes=self._episodes, counters=counters()
                    )
                    self._episodes = []
                    if put:  # the buffer tells a repeat by its sequence number, so puts go in order
                        await asyncio.shield(put)
                    put = leases.put(lease, request)
        except Exception:
            if put:  # so that a stream that ends well knows its items to be stored
                await asyncio.shield(put)
            raise

    async def evaluate(self, learner: "LearnerServiceAsyncStub") -> None:
        """Plays one episode in each slot, with weights that stay the same throughout. Returns if it reported."""
        remote, engine = self._remote, self._term.engine
        call: Any = learner.Evaluate(wait_for_ready=True)
        try:
            policy = await self._pause(weights.receive(call, engine, greedy=True))
            tally = FirstEpisodes(remote.slots, self._term.config.eval.max_steps)
            while not tally.complete:
                if self._term.closing.is_set():
                    raise Dismissed
                decision = await engine.act(policy, remote.observation, self._slots, 0)
                tally.add(await remote.step(decision.action, ends_segment=True))
            await call.write(EvaluateRequest(episodes=tally.episodes()))
            await call.done_writing()
            await call.code()
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            raise rpc.StatusError(grpc.StatusCode.UNAVAILABLE, "lost the learner") from None
        finally:
            call.cancel()

    async def _play_segment(self, lease: Lease) -> Recorder | None:
        """None if the lease was dropped meanwhile."""
        remote, term = self._remote, self._term
        segment = Recorder(remote.observation, self._first_slot)
        for left in reversed(range(term.config.segment_steps)):
            if term.over:
                raise Dismissed
            if lease.gone:
                return None
            policy = term.newest.value
            assert policy
            decision = await term.engine.act(policy, remote.observation, self._slots, self._step)
            step = await remote.step(decision.action, ends_segment=not left)
            self._step += 1
            self._episodes += remote.tally.add(step)
            segment.add(decision.sample, decision.log_prob, decision.version, step)
        return segment

    async def _admit(self, leases: Leases, lease: Lease) -> None:
        name = f"slots {self._first_slot}-{self._first_slot + self._remote.slots - 1}"
        await self._hold(await leases.admit(lease, self._remote.slots, name))

    async def _hold(self, version: int) -> None:
        await self._term.newest.get(lambda policy: policy.version >= version)

    async def _pause(self, wait: Coroutine[Any, Any, Any]) -> Any:
        async def dismissal() -> None:
            await self._term.closing.wait()
            raise Dismissed

        self._remote.pause()
        return await first(self._remote.interruption(), dismissal(), wait)
