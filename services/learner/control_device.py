"""A control algorithm on the learner's devices: one program for the whole update."""

from collections.abc import Sequence
from typing import Any

import jax

from headrace import algorithms, codec, compilation, segment, trees
from headrace.algorithms import Batch, Metrics, State
from headrace.codec import Arrays
from headrace.config import Config
from headrace.errors import InputError
from headrace.services.learner.device import Device, Packed, Portion, if_finite
from headrace.services.learner.progress import Contents
from headrace.spaces import Spaces


class ControlDevice(Device):
    def __init__(self, config: Config, spaces: Spaces) -> None:
        compilation.choose_cpu_threads(compilation.is_small(config, spaces) and not config.replay_items)
        super().__init__()
        self._config, self._spaces = config, spaces
        if config.batch_items % self._mesh.size:
            raise InputError(
                f"a batch of {config.batch_items} items does not divide among {self._mesh.size} devices: "
                "change algorithm.batch_steps or algorithm.segment_steps"
            )
        self._algorithm = algorithms.build(config, spaces)

    def compile(self, state: State) -> None:
        def update(state: State, batch: Batch) -> tuple[State, Metrics]:
            return if_finite(state, *self._algorithm.update(state, batch))

        spread = self._spread(update, (self._copied.spec, self._split.spec), self._copied.spec)
        shapes = {
            name: jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype), sharding=self._split)
            for name, array in self._example_batch().items()
        }
        self._program = spread.lower(state, shapes).compile(compilation.options(self._config))

    def pack(self, portions: Sequence[Portion]) -> Packed:
        batch = segment.read_batch(portions)
        contents = Contents(batch["reward"].size, int(batch["ended"].sum()))
        return Packed(jax.block_until_ready(jax.device_put(batch, self._split)), int(batch["version"].min()), contents)

    def serialise_weights(self, state: State) -> bytes:
        return codec.dumps(trees.flatten(state["actor"]))

    def _example_batch(self) -> Arrays:
        return segment.empty_batch(self._config, self._spaces)

    def _new_state(self, abstract: bool) -> State:
        return self._seeded(self._algorithm.init, self._config.seed, abstract)

    def _update(self, state: State, batch: Batch) -> Any:
        return self._program(state, batch)
