"""The policy as pure functions of its weights. The collector, the learner and `load_policy` share it."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from headrace import config
from headrace.models.actions import Actions
from headrace.models.features import Encoder, Features
from headrace.models.networks import Network
from headrace.spaces import Spaces

Weights: TypeAlias = dict[str, Any]
"""Nested dicts of arrays."""


class Actor:
    """Its weights are {"params": {"network", "log_std"}, "normaliser"}. Only boxes have a `log_std`."""

    def __init__(self, settings: config.Network, spaces: Spaces) -> None:
        self._log_std = settings.log_std
        self.encoder, self.actions = Encoder(spaces, settings.normalise), Actions(spaces)
        self.example: Features = jax.eval_shape(
            lambda observation: self.encoder(self.encoder.init(), observation), spaces.empty_observation(2)
        )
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
        """Samples [N, A] and their log-probabilities [N], for uniform noise [N, actions.outputs]."""
        features = self.encoder(weights["normaliser"], observation)
        outputs, log_std = self.distribution(weights["params"], features)
        samples = self.actions.sample(outputs, log_std, noise)
        return samples, self.actions.log_prob(outputs, log_std, samples)
