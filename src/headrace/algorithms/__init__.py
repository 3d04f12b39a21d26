"""Learning algorithms: pure functions over explicit state, with no I/O."""

from typing import Any, Protocol, TypeAlias

import jax

from headrace import configure, plugins
from headrace.config import Config
from headrace.models.actor import Acting
from headrace.spaces import Spaces

State: TypeAlias = dict[str, Any]
Batch: TypeAlias = dict[str, jax.Array]
Metrics: TypeAlias = dict[str, jax.Array]

DATA = "data"
"""The axis name of the devices that a batch is split over."""


class Algorithm(Protocol):
    """Made as `cls(config, spaces)`. `cls.Settings` is the class of `config.algorithm`."""

    @property
    def actor(self) -> Acting: ...

    def init(self, key: jax.Array) -> State:
        """Everything that a resume needs, as a dict of trees.

        Collectors act with the weights under "actor". Another run can start from all but "optimiser".
        """

    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        """Runs on each device, on its share of a batch (see `headrace.segment.read_batch`).

        It must average over `DATA`, so that all devices return the same state and scalar metrics.
        """


def load(name: str) -> Any:
    """The class of an algorithm."""
    return plugins.load(configure.ALGORITHMS[name][0] if name in configure.ALGORITHMS else name, "algorithm.name")


def build(config: Config, spaces: Spaces) -> Algorithm:
    # A config that came from the buffer has the algorithm's own keys as loose extras.
    algorithm: Algorithm = load(config.algorithm.name)(configure.build(configure.to_keys(config)), spaces)
    return algorithm
