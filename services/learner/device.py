"""An algorithm compiled for all of this learner's devices, each taking a share of a batch."""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from headrace import algorithms, codec, compilation, segment, trees
from headrace.algorithms import DATA, Batch, Metrics, State
from headrace.codec import Arrays
from headrace.config import Config
from headrace.errors import InputError
from headrace.spaces import Spaces


class Outcome(NamedTuple):
    state: State
    metrics: Metrics
    seconds: float


class Device:
    """Every method blocks, so call them in a thread."""

    def __init__(self, config: Config, spaces: Spaces) -> None:
        self._config, self._spaces = config, spaces
        devices = jax.local_devices()
        self.description = f"{len(devices)} x {devices[0].device_kind}"
        if config.batch_items % len(devices):
            raise InputError(
                f"a batch of {config.batch_items} items does not divide among {len(devices)} devices: "
                "change algorithm.batch_steps or algorithm.segment_steps"
            )
        self._mesh = Mesh(np.array(devices), (DATA,))
        self._copied, self._split = (NamedSharding(self._mesh, spec) for spec in (PartitionSpec(), PartitionSpec(DATA)))
        self._algorithm = algorithms.build(config, spaces)

    def initial_state(self, saved: Arrays, parts: str) -> State:
        """A new state, with `saved` in place of "all" its parts, its "weights", or "none"."""
        init = jax.jit(lambda seed: self._algorithm.init(jax.random.key(seed)), out_shardings=self._copied)
        seed = np.uint32(self._config.seed)
        state: State = init.eval_shape(seed) if parts == "all" else init(seed)
        if parts == "none":
            return state
        restored = {name: part for name, part in state.items() if parts == "all" or name != "optimiser"}
        saved = {path: array for path, array in saved.items() if path.partition("/")[0] in restored}
        return state | dict(jax.device_put(trees.refill(restored, saved), self._copied))

    def compile(self, state: State) -> None:
        def update(state: State, batch: Batch) -> tuple[State, Metrics]:
            new, metrics = self._algorithm.update(state, batch)
            sound = jnp.isfinite(sum(jnp.sum(leaf * 0.0) for leaf in jax.tree.leaves(new)))
            kept = jax.tree.map(lambda after, before: jnp.where(sound, after, before), new, state)
            return kept, metrics | {"skipped": ~sound}

        specs = self._copied.spec, self._split.spec
        spread = jax.shard_map(update, mesh=self._mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
        shapes = {
            name: jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype), sharding=self._split)
            for name, array in segment.empty_batch(self._config, self._spaces).items()
        }
        self._update: Any = jax.jit(spread).lower(state, shapes).compile(compilation.options(self._config))

    def put(self, batch: Arrays) -> Batch:
        """Copies a batch to the devices. This overlaps with a running update."""
        on_device: Batch = jax.block_until_ready(jax.device_put(batch, self._split))
        return on_device

    def update(self, state: State, batch: Batch) -> Outcome:
        """An update that would leave anything non-finite is skipped, and its metrics say so."""
        start = time.perf_counter()
        state, metrics = jax.block_until_ready(self._update(state, batch))
        return Outcome(state, metrics, time.perf_counter() - start)


def serialise_weights(state: State) -> bytes:
    return codec.dumps(trees.flatten(state["actor"]))


def read_metrics(metrics: Metrics) -> dict[str, float]:
    return {name: float(value) for name, value in jax.device_get(metrics).items()}
