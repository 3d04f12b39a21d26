"""Batched inference on tokens. Replies join and leave the batch between any two calls to the device."""

import asyncio
import hashlib
import heapq
import queue
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import NamedTuple

import jax
import numpy as np

from headrace.agent_config import AgentConfig
from headrace.codec import Array, Arrays
from headrace.errors import InputError
from headrace.llm.chat_format import ChatFormat
from headrace.llm.model import LanguageModel
from headrace.services.collector.kv_cache import Cells, Context
from headrace.services.collector.term import Policy
from headrace.services.collector.token_programs import MAX_STEPS, Programs, Span
from headrace.waiting import Latest

_CALL_SECONDS = 0.02  # a quick model takes several steps in a call, but not so many that newcomers wait long


@dataclass(frozen=True)
class Party:
    """What the episodes of one group have in common."""

    number: int
    """Lower ones go first, for they are closer to being stale."""
    fixed: Policy | None = None
    """To evaluate these weights, with the most likely tokens. Otherwise the newest are sampled from."""
    prompt: Context = field(default_factory=Context)


class Drawn(NamedTuple):
    tokens: list[int]
    log_probs: list[float]
    version: int


@dataclass(eq=False)
class _Request:
    party: Party
    context: Context
    prompt: list[int]
    noise: Array  # [tokens that it may still draw, 2]
    answers: asyncio.Queue[Drawn | None] = field(default_factory=asyncio.Queue)
    last: int = 0  # the one token that is not in the cache yet
    abandoned: bool = False

    @property
    def wanted(self) -> bool:
        return not (self.abandoned or self.context.forgotten)


class Sampler:
    """Making one compiles, so do that in a thread. `run` must be running."""

    def __init__(self, config: AgentConfig) -> None:
        self._settings, self.model = config.sampler, LanguageModel(config.model)
        self.format = ChatFormat(config.model)
        if self.format.vocabulary > self.model.architecture.vocabulary + 1:  # Gemma's has a spare image token
            raise InputError("model.id: its tokenizer has more tokens than its config.json's vocab_size")
        self._base = self.model.load_base(config.seed) if config.model.lora_rank else {}
        self._programs = Programs(config, self.model, self.format.stops)
        self._cells = Cells(self._programs.cells)
        self.newest: Latest[Policy] = Latest()
        self.counts: Counter[str] = Counter()
        """Of tokens: `prefilled`."""
        self._inbox: queue.SimpleQueue[_Request | Context | None] = queue.SimpleQueue()
        self._waiting: list[tuple[int, int, _Request]] = []
        self._running: list[_Request] = []
        self._arrivals, self._steps, self._latest_group = count(), 1, 0

    def load(self, version: int, weights: bytes) -> Policy:
        return self.policy(version, self.model.loads(weights))

    def policy(self, version: int, trained: Arrays) -> Policy:
        cast = {name: np.asarray(array, self.model.dtype) for name, array in trained.items()}
        return Policy(version, self._base | jax.device_put(cast))

    async def run(self) -> None:
        """Serves `generate`, on a thread of its own, until cancelled or the device fails."""
        loop = asyncio.get_running_loop()
        try:
            await asyncio.to_thread(self._work, loop)
        finally:
            self._inbox.put(None)

    async def generate(
        self, party: Party, context: Context, prompt: list[int], max_tokens: int, key: Sequence[int]
    ) -> AsyncGenerator[Drawn, None]:
        """The reply to a prompt, as it comes, with its stop token. Its randomness follows from `key` alone.

        `context` carries an episode's cache from turn to turn, and must be `forget`ten in the end.
        """
        bits = np.frombuffer(hashlib.shake_128(repr(tuple(key)).encode()).digest(8 * max_tokens), "<u4")
        request = _Request(party, context, prompt, (bits >> 8).reshape(-1, 2) * 2.0**-24)
        self._inbox.put(request)
        try:
            while drawn := await request.answers.get():
                yield drawn
        finally:
            request.abandoned = True

    def forget(self, context: Context) -> None:
        self._inbox.put(context)

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while self._receive():
            newest, answers = self.newest.value, []
            for _, alike in groupby(self._admit(newest), lambda admitted: id(admitted[0])):
                policies, spans = zip(*alike, strict=True)
                self._programs.prefill(policies[0].weights, spans)
            by_policy: dict[int, list[_Request]] = {}
            for request in self._running:
                by_policy.setdefault(id(request.party.fixed), []).append(request)
            for requests in by_policy.values():
                answers += self._decode(requests, newest)
            self._running = [request for request in self._running if len(request.noise)]
            loop.call_soon_threadsafe(_deliver, answers)

    def _receive(self) -> bool:
        """Waits for work, and returns whether to go on."""
        forgotten: list[Context] = []
        while not self._inbox.empty() or not (self._running or self._waiting or forgotten):
            match self._inbox.get():
                case _Request() as request:
                    # An evaluation's numbers are its own, so it takes its turn with the newest group.
                    number = self._latest_group if request.party.fixed else request.party.number
                    self._latest_group = max(self._latest_group, number)
                    heapq.heappush(self._waiting, (number, next(self._arrivals), request))
                case Context() as context:
                    context.forgotten = True
                    forgotten.append(context)
                case None:
                    return False
        running, self._running = self._running, []
        for request in running:
            if request.wanted:
                self._running.append(request)
            else:
                self._cells.rest(request.context)
        for context in forgotten:
            self._cells.drop(context)
        return True

    def _admit(self, newest: Policy | None) -> list[tuple[Policy, Span]]:
        """Starts replies while the batch and the cache have room, and returns what they need prefilled."""
        admitted = []
        while self._waiting and len(self._running) < self._settings.batch:
            request = self._waiting[0][2]
            party, context, policy = request.party, request.context, request.party.fixed or newest
            assert policy
            if request.wanted:
                *known, request.last = request.prompt
                fresh = not context.tokens
                if fresh and party.prompt.version == policy.version:
                    self._cells.share(party.prompt, context, known)
                # Room for the whole reply, so that one which has begun never has to wait.
                if not self._cells.reserve(context, known, len(known) + len(request.noise)):
                    break
                start = len(context.tokens)
                admitted.append((policy, Span(context.cells, start, known[start:])))
                self.counts["prefilled"] += len(known) - start
                context.tokens = known
                if fresh and not start and not party.prompt.forgotten:
                    self._cells.share(context, party.prompt, known)
                    party.prompt.version = policy.version
                self._running.append(request)
            heapq.heappop(self._waiting)
        return admitted

    def _decode(self, requests: list[_Request], newest: Policy | None) -> list[tuple[_Request, Drawn, bool]]:
        """What each request drew, and whether that is the last."""
        fixed, began = requests[0].party.fixed, time.perf_counter()
        policy = fixed or newest
        assert policy
        spans = [Span(request.context.cells, len(request.context.tokens), [request.last]) for request in requests]
        noises = [request.noise[: self._steps] for request in requests]
        results = self._programs.decode(policy.weights, spans, noises, 0 if fixed else self._settings.temperature)
        step_seconds = (time.perf_counter() - began) / max(len(tokens) for tokens, _ in results)
        self._steps = min(max(1, int(_CALL_SECONDS / step_seconds)), MAX_STEPS)

        answers = []
        for request, (tokens, log_probs) in zip(requests, results, strict=True):
            request.context.tokens += [request.last, *tokens[:-1]]
            request.last = tokens[-1]
            request.noise = request.noise[:0] if request.last in self.format.stops else request.noise[len(tokens) :]
            if not len(request.noise):
                self._cells.rest(request.context)
            answers.append((request, Drawn(tokens, log_probs, policy.version), not len(request.noise)))
        return answers


def _deliver(answers: list[tuple[_Request, Drawn, bool]]) -> None:
    for request, drawn, last in answers:
        request.answers.put_nowait(drawn)
        if last:
            request.answers.put_nowait(None)
