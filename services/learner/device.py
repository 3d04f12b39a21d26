"""An algorithm compiled for all of this learner's devices, each taking a share of a batch."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from headrace import trees
from headrace.algorithms import DATA, Metrics, State
from headrace.codec import Arrays
from headrace.services.learner.progress import Contents
from headrace.v1.play_pb2 import Episode

Portion = tuple[bytes, int, int]
"""A block, and where the batch's items start and stop in it."""


class Packed(NamedTuple):
    batch: Any  # on the devices
    oldest_version: int
    contents: Contents
    episodes: Sequence[Episode] = ()  # that it holds, if collectors do not report them


class Outcome(NamedTuple):
    state: State
    metrics: Metrics
    seconds: float


class Device(ABC):
    """What differs from one workload to another. Every method blocks, so call them in a thread."""

    def __init__(self) -> None:
        devices = jax.local_devices()
        self.description = f"{len(devices)} x {devices[0].device_kind}"
        self._mesh = Mesh(np.array(devices), (DATA,))
        self._copied, self._split = (NamedSharding(self._mesh, spec) for spec in (PartitionSpec(), PartitionSpec(DATA)))

    def initial_state(self, saved: Arrays, parts: str) -> State:
        """A new state, with `saved` in place of "all" its parts, its "weights", or "none"."""
        state = self._new_state(abstract=parts == "all")
        if parts == "none":
            return state
        restored = {name: part for name, part in state.items() if parts == "all" or name != "optimiser"}
        saved = {path: array for path, array in saved.items() if path.partition("/")[0] in restored}
        return state | dict(jax.device_put(trees.refill(restored, saved), self._copied))

    def update(self, state: State, batch: Any) -> Outcome:
        """An update that would leave anything non-finite is skipped, and its metrics say so."""
        start = time.perf_counter()
        state, metrics = jax.block_until_ready(self._update(state, batch))
        return Outcome(state, metrics, time.perf_counter() - start)

    def _seeded(self, init: Callable[[jax.Array], State], seed: int, abstract: bool) -> State:
        """What `init` makes from the seed, on every device, or only its shapes."""
        jitted: Any = jax.jit(lambda seed: init(jax.random.key(seed)), out_shardings=self._copied)
        state: State = (jitted.eval_shape if abstract else jitted)(np.uint32(seed))
        return state

    def _spread(self, function: Callable[..., Any], inputs: tuple[Any, ...], output: Any, **options: Any) -> Any:
        """The function, jitted to run on each device with its share of the inputs that are split."""
        mapped = jax.shard_map(function, mesh=self._mesh, in_specs=inputs, out_specs=output, check_vma=False)
        return jax.jit(mapped, **options)

    @abstractmethod
    def compile(self, state: State) -> None: ...

    @abstractmethod
    def pack(self, portions: Sequence[Portion]) -> Packed:
        """Copies a batch to the devices. This overlaps with a running update."""

    @abstractmethod
    def serialise_weights(self, state: State) -> bytes:
        """What collectors act with."""

    @abstractmethod
    def _new_state(self, abstract: bool) -> State: ...

    @abstractmethod
    def _update(self, state: State, batch: Any) -> tuple[State, Metrics]: ...


def if_finite(before: State, after: State, metrics: Metrics) -> tuple[State, Metrics]:
    sound = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(after)]).all()
    # A `where` for each of many weights would take XLA minutes to compile.
    return jax.lax.cond(sound, lambda: after, lambda: before), metrics | {"skipped": ~sound}


def read_metrics(metrics: Metrics) -> dict[str, float]:
    return {name: float(value) for name, value in jax.device_get(metrics).items()}
