"""The policy as pure functions of its weights. The collector, the learner and `load_policy` share it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp

from headrace import config
from headrace.codec import Array
from headrace.models.actions import Actions
from headrace.models.features import Encoder, Features
from headrace.models.networks import Network
from headrace.spaces import Spaces

Weights: TypeAlias = dict[str, Any]
"""Nested dicts of arrays."""


class Acting(Protocol):
    """What a collector, or `load_policy`, needs of a policy. `Actor` documents the methods."""

    actions: Actions
    noise_width: int

    def shapes(self) -> Weights: ...

    def act(
        self, weights: Weights, observation: Mapping[str, jax.Array], noise: jax.Array
    ) -> tuple[jax.Array, jax.Array]: ...

    def explore(self, uniforms: Iterator[Array], starting: Callable[[], Array]) -> Iterator[Array]: ...


class Actor:
    """Its weights are {"params": {"network", "log_std"}, "normaliser"}. Only boxes have a `log_std`."""

    def __init__(self, settings: config.Network, spaces: Spaces) -> None:
        self._log_std = settings.log_std
        self.encoder, self.actions = Encoder(spaces, settings.normalise), Actions(spaces)
        self.example, self.noise_width = self.encoder.example(spaces), self.actions.outputs
        self._network = Network(settings, self.example, self.actions.outputs, gain=0.01)

    def init(self, key: jax.Array) -> Weights:
        params: Weights = {"network": self._network.init(key)}
        if self.actions.continuous:
            params["log_std"] = jnp.full(self.actions.continuous, self._log_std, jnp.float32)
        return {"params": params, "normaliser": self.encoder.init()}

    def shapes(self) -> Weights:
        """Weights that have only shapes and types."""
        return dict(jax.eval_shape(lambda: self.init(jax.random.key(0))))

    def distribution(self, params: Weights, features: Features) -> tuple[jax.Array, jax.Array]:
        """The `outputs` and `log_std` that the methods of `actions` take."""
        return self._network(params["network"], features), params.get("log_std", jnp.zeros(0))

    def act(
        self, weights: Weights, observation: Mapping[str, jax.Array], noise: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Samples [N, A] and their log-probabilities [N], for uniform noise [N, noise_width]."""
        features = self.encoder(weights["normaliser"], observation)
        outputs, log_std = self.distribution(weights["params"], features)
        samples = self.actions.sample(outputs, log_std, noise)
        return samples, self.actions.log_prob(outputs, log_std, samples)

    def explore(self, uniforms: Iterator[Array], starting: Callable[[], Array]) -> Iterator[Array]:
        """A stream's noise at each step, from fresh uniform numbers. `starting()` says whose episodes begin now."""
        return uniforms
