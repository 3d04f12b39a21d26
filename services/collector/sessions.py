"""What happens on one `Play` stream of a control run."""

import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace import compilation
from headrace.config import Config
from headrace.episodes import FirstEpisodes
from headrace.models import noise
from headrace.models.actions import GREEDY
from headrace.play import Remote
from headrace.segment import Recorder
from headrace.services.collector import weights
from headrace.services.collector.engine import Engine
from headrace.services.collector.leases import Lease, Leases, Producer
from headrace.services.collector.term import STREAM_SECONDS, Dismissed, Term
from headrace.spaces import Spaces
from headrace.v1.buffer_pb2 import PutRequest, ReleaseRequest
from headrace.v1.play_pb2 import ROLE_EVALUATION, ROLE_HOSTED, Episode
from headrace.waiting import first

if TYPE_CHECKING:
    from headrace.v1.learner_pb2_grpc import LearnerServiceAsyncStub


class Segments:
    """A collector's control workload."""

    def __init__(
        self, config: Config, spaces: Spaces, leases: Leases, learner: Any, counters: Callable[[], dict[str, int]]
    ) -> None:
        """This compiles, so call it in a thread."""
        compilation.choose_inference_device(config, spaces)
        compilation.choose_cpu_threads(compilation.is_small(config, spaces))
        self.term = Term(config, Engine(config, spaces))
        self._spaces, self._leases, self._learner, self._counters = spaces, leases, learner, counters

    async def work(self) -> None:
        """Each stream does its own."""

    async def serve(self, remote: Remote) -> None:
        self._spaces.require_same(remote.spaces)
        self.term.engine.streams += 1
        try:
            if remote.placement.role == ROLE_EVALUATION:
                await Session(remote, self.term).evaluate(self._learner)
            else:
                await Session(remote, self.term).train(self._leases, self._counters)
        finally:
            self.term.engine.streams -= 1


class Session:
    def __init__(self, remote: Remote, term: Term[Config, Engine]) -> None:
        self._remote, self._term = remote, term
        self._first_slot = remote.placement.first_slot
        slots = self._first_slot + np.arange(remote.slots)
        uniforms = noise.uniform(term.config.seed, slots, remote.placement.step, term.engine.noise_width)
        self._noise = term.engine.explore(uniforms, lambda: remote.tally.steps == 0)
        self._episodes: list[Episode] = []

    async def train(self, leases: Leases, counters: Callable[[], dict[str, int]]) -> None:
        """Turns steps into items: wait for a lease, play a segment, put it, and again."""
        remote, opened = self._remote, time.monotonic()
        lockstep = self._term.config.lockstep and remote.placement.role == ROLE_HOSTED
        name = f"slots {self._first_slot}-{self._first_slot + remote.slots - 1}"
        with leases.producer(remote.slots, name) as producer:
            try:
                while lockstep or time.monotonic() - opened < STREAM_SECONDS:
                    lease = producer.ask()
                    if not self._may_start(lease):
                        await self._pause(self._term.granted(lease))
                    segment = await self._play_segment(producer, lease, ask_ahead=not lockstep)
                    if segment is None:
                        continue
                    version = min(segment.versions)
                    request = PutRequest(version=version, episodes=self._episodes, counters=counters())
                    self._episodes = []
                    producer.put(lease, request, segment.block)
                    if lockstep and await producer.stored():
                        # Or a quick stream would take a slow one's turn.
                        await self._pause(self._term.hold(version + 1))
                raise Dismissed
            except Exception:
                await producer.stored()  # so that a stream that ends well knows its items to be stored
                raise

    async def evaluate(self, learner: "LearnerServiceAsyncStub") -> None:
        """Plays one episode in each slot, with weights that stay the same throughout. Returns if it reported."""
        remote, engine = self._remote, self._term.engine
        async with weights.evaluation(learner, engine) as (receiving, episodes):
            policy = await self._pause(receiving)
            greedy = np.full((remote.slots, engine.noise_width), GREEDY, np.float32)
            tally = FirstEpisodes(remote.slots, self._term.config.eval.max_steps)
            while not tally.complete:
                if self._term.closing.is_set():
                    raise Dismissed
                decision = await engine.act(policy, remote.observation, greedy)
                tally.add(await remote.step(decision.action, ends_segment=True))
            episodes += tally.episodes()

    async def _play_segment(self, producer: Producer, lease: Lease, ask_ahead: bool) -> Recorder | None:
        """None if the lease was dropped meanwhile, or nothing of the segment can be trained on."""
        remote, term = self._remote, self._term
        segment = Recorder(remote.observation, self._first_slot)
        lease.begun = True
        for left in reversed(range(term.config.segment_steps)):
            if term.over:
                raise Dismissed
            if lease.gone:
                producer.release(lease)
                return None
            if ask_ahead and left <= 1:
                producer.ask()  # so that, if there is room, the next segment starts without a pause
            policy = term.newest.value
            assert policy
            decision = await term.engine.act(policy, remote.observation, next(self._noise))
            step = await remote.step(decision.action, ends_segment=not left)
            lease.used = True
            self._episodes += remote.tally.add(step)
            segment.add(decision.sample, decision.log_prob, decision.version, step)
        if not segment.usable:
            producer.release(lease, ReleaseRequest(reason="diverged"))
            return None
        return segment

    def _may_start(self, lease: Lease) -> bool:
        policy = self._term.newest.value
        if self._term.closing.is_set() or not lease.grant.done():
            return False
        return policy is not None and policy.version >= lease.grant.result().version

    async def _pause(self, wait: Coroutine[Any, Any, Any]) -> Any:
        async def dismissal() -> None:
            await self._term.closing.wait()
            raise Dismissed

        self._remote.pause()
        return await first(self._remote.interruption(), dismissal(), wait)
