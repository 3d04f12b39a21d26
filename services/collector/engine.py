"""Batched inference on tensors, at a few shapes that are compiled up front."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from headrace import algorithms, codec, compilation, trees
from headrace.codec import Array, Arrays
from headrace.config import Config
from headrace.models.actions import GREEDY
from headrace.models.actor import Acting
from headrace.services.collector.term import Policy
from headrace.spaces import Spaces

_MAX_ROWS = 1024
_LOCKSTEP_ROWS = 64
_INLINE_SECONDS = 0.002  # quicker inference than this is not worth a trip to another thread


class Decision(NamedTuple):
    action: Arrays  # in the environment's units
    sample: Array
    log_prob: Array
    version: int


class _Request(NamedTuple):
    policy: Policy
    observation: Arrays
    noise: Array
    answer: asyncio.Future[Array]


class Engine:
    """Answers all the streams that are waiting with one call. Making one compiles, so do that in a thread."""

    def __init__(self, config: Config, spaces: Spaces) -> None:
        self._actor = algorithms.build(config, spaces).actor
        self.noise_width, self.explore = self._actor.noise_width, self._actor.explore
        self.streams = 0
        """How many may call `act`. A lone one has nobody to share a call with, and so need not wait."""
        self._shapes = self._actor.shapes()
        self._waiting: list[_Request] = []
        self._worker: asyncio.Task[None] | None = None
        self._programs: dict[int, Callable[..., jax.Array]] = {}
        weights = jax.device_put([_zeros(leaf) for leaf in jax.tree.leaves(self._shapes)])
        infer = _jitted(self._actor, self._shapes)
        for rows in _sizes(config):
            observation = jax.tree.map(_zeros, spaces.empty_observation(rows))
            arguments = weights, observation, np.full((rows, self.noise_width), GREEDY, np.float32)
            self._programs[rows] = program = infer.lower(*arguments).compile(compilation.options(config))
            seconds = min(_timed(program, arguments) for _ in range(3))
        self._inline = seconds < _INLINE_SECONDS

    def load(self, version: int, weights: bytes) -> Policy:
        """Copies serialised weights to the device."""
        leaves = jax.tree.leaves(trees.refill(self._shapes, codec.loads(weights)))
        return Policy(version, jax.device_put(leaves))

    async def act(self, policy: Policy, observation: Arrays, noise: Array) -> Decision:
        if self._inline and self.streams == 1:
            outputs = self._infer(policy, observation, noise)
        else:
            answer: asyncio.Future[Array] = asyncio.get_running_loop().create_future()
            self._waiting.append(_Request(policy, observation, noise, answer))
            self._worker = self._worker or asyncio.create_task(self._work())
            outputs = await answer
        sample = outputs[:, :-1]
        return Decision(self._actor.actions.to_env(sample), sample, outputs[:, -1], policy.version)

    async def _work(self) -> None:
        while self._waiting:
            policy = self._waiting[0].policy
            requests = [request for request in self._waiting if request.policy is policy]
            self._waiting = [request for request in self._waiting if request.policy is not policy]
            try:
                outputs = self._merge(requests) if self._inline else await asyncio.to_thread(self._merge, requests)
            except Exception as error:
                for request in requests:
                    if not request.answer.done():
                        request.answer.set_exception(error)
                continue
            start = 0
            for request in requests:
                rows = slice(start, start := start + len(request.noise))
                if not request.answer.done():
                    request.answer.set_result(outputs[rows])
        self._worker = None

    def _merge(self, requests: list[_Request]) -> Array:
        policy, observation, noise, _ = requests[0]
        if len(requests) > 1:
            observation = {key: np.concatenate([r.observation[key] for r in requests]) for key in observation}
            noise = np.concatenate([request.noise for request in requests])
        return self._infer(policy, observation, noise)

    def _infer(self, policy: Policy, observation: Arrays, noise: Array) -> Array:
        """[rows, A + 1]: each row's sample, then its log-probability."""
        if program := self._programs.get(len(noise)):
            return np.asarray(program(policy.weights, observation, noise))
        parts, largest = [], max(self._programs)
        for start in range(0, len(noise), largest):
            rows = min(largest, len(noise) - start)
            size = next(size for size in self._programs if size >= rows)
            chunk = {key: _padded(array[start : start + rows], size) for key, array in observation.items()}
            outputs = self._programs[size](policy.weights, chunk, _padded(noise[start : start + rows], size))
            parts.append(np.asarray(outputs)[:rows])
        return np.concatenate(parts)


def _sizes(config: Config) -> list[int]:
    """The batch sizes to compile, in increasing order. Each costs time at the start, so there are few."""
    if config.lockstep:
        # Rounding may differ from one size to another, and which streams meet in a call is chance.
        return [_LOCKSTEP_ROWS]
    largest = min(config.batch_items, _MAX_ROWS)
    return [largest // 8, largest] if largest >= 16 else [largest]


def _jitted(actor: Acting, shapes: Any) -> Any:
    def infer(weights: list[jax.Array], observation: dict[str, jax.Array], noise: jax.Array) -> jax.Array:
        samples, log_probs = actor.act(jax.tree.unflatten(jax.tree.structure(shapes), weights), observation, noise)
        # One array, because each one that comes back from the device costs as much as a small network.
        return jnp.concatenate([samples, log_probs[:, None]], axis=1)

    return jax.jit(infer)


def _zeros(like: Any) -> Array:
    return np.zeros(like.shape, like.dtype)


def _padded(array: Array, rows: int) -> Array:
    padded = np.zeros((rows, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def _timed(program: Callable[..., jax.Array], arguments: tuple[Any, ...]) -> float:
    start = time.perf_counter()
    np.asarray(program(*arguments))
    return time.perf_counter() - start
