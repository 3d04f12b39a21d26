"""The policies of the off-policy algorithms, whose samples are within [-1, 1]."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from headrace import config
from headrace.codec import Array
from headrace.errors import InputError
from headrace.models.actions import Actions
from headrace.models.actor import Weights
from headrace.models.features import Encoder, Features
from headrace.models.networks import Network, Params
from headrace.spaces import Spaces

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


class Body(Protocol):
    """A network that may keep statistics, and may hold its parameters to a constraint."""

    def init(self, key: jax.Array) -> tuple[Params, Params]: ...

    def __call__(
        self, params: Params, statistics: Params, features: Features, training: bool
    ) -> tuple[jax.Array, Params]: ...

    def constrain(self, params: Params) -> Params: ...


class PlainBody:
    """A `Network`, which does neither."""

    def __init__(self, settings: config.Network, example: Features, outputs: int) -> None:
        self._network = Network(settings, example, outputs, gain=0.01)

    def init(self, key: jax.Array) -> tuple[Params, Params]:
        return self._network.init(key), {}

    def __call__(
        self, params: Params, statistics: Params, features: Features, training: bool
    ) -> tuple[jax.Array, Params]:
        return self._network(params, features), statistics

    def constrain(self, params: Params) -> Params:
        return params


class SquashedActor:
    """tanh of a Gaussian, whose log standard deviation the network sets within `log_stds`.

    Its weights are {"params", "statistics", "normaliser", "random"}. While `random` is 1, actions are uniform.
    """

    outputs_for_each = 2

    def __init__(
        self,
        settings: config.Network,
        spaces: Spaces,
        body: Callable[[Features, int], Body],
        log_stds: tuple[float, float] = (-5, 0),
    ) -> None:
        self.encoder, self.actions, self._log_stds = Encoder(spaces, settings.normalise), Actions(spaces), log_stds
        if self.actions.continuous != self.actions.size:
            raise InputError("this algorithm needs actions that are all a Box: for discrete ones, use ppo")
        self.example = self.encoder.example(spaces)
        self.body = body(self.example, self.outputs_for_each * self.actions.size)
        self.noise_width = self.actions.size + 1  # the last is for `explore`

    def init(self, key: jax.Array) -> Weights:
        params, statistics = self.body.init(key)
        return {"params": params, "statistics": statistics, "normaliser": self.encoder.init(), "random": jnp.ones(())}

    def shapes(self) -> Weights:
        return dict(jax.eval_shape(lambda: self.init(jax.random.key(0))))

    def draw(self, outputs: jax.Array, gaussian: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Samples [N, A] and their log-probabilities [N], for the body's outputs and standard normal noise."""
        (mean, spread), (low, high) = jnp.split(outputs, 2, axis=1), self._log_stds
        log_std = low + (high - low) * jax.nn.sigmoid(2 * spread)
        raw = mean + jnp.exp(log_std) * gaussian
        log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))  # of tanh
        return jnp.tanh(raw), (-0.5 * jnp.square(gaussian) - log_std - _LOG_ROOT_2PI - log_slope).sum(1)

    def act(
        self, weights: Weights, observation: Mapping[str, jax.Array], noise: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """As `Actor.act`."""
        features, uniform = self.encoder(weights["normaliser"], observation), 2 * noise[:, :-1] - 1
        outputs, _ = self.body(weights["params"], weights["statistics"], features, training=False)
        samples, log_probs = self._explore(outputs, math.sqrt(2) * jax.lax.erf_inv(uniform), noise[:, -1:])
        return jnp.where(weights["random"] > 0, uniform, samples), log_probs

    def explore(self, uniforms: Iterator[Array], starting: Callable[[], Array]) -> Iterator[Array]:
        """As `Actor.explore`."""
        return uniforms

    def _explore(self, outputs: jax.Array, gaussian: jax.Array, level: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.draw(outputs, gaussian)


class PersistentActor(SquashedActor):
    """Holds its noise for k steps, with P(k) proportional to 1 / k^2 up to 16, to explore further."""

    def explore(self, uniforms: Iterator[Array], starting: Callable[[], Array]) -> Iterator[Array]:
        shares = np.cumsum(np.arange(1.0, 17.0) ** -2)
        held: Array = np.zeros(1, np.float32)
        left: Array = np.zeros(1, int)
        for fresh in uniforms:
            due = np.broadcast_to(left, len(fresh)) == 0
            held = np.where(due[:, None], fresh, held)
            left = np.where(due, np.searchsorted(shares, fresh[:, -1] * shares[-1]), left - 1)
            yield held


class DeterministicActor(SquashedActor):
    """tanh of the network's output. Each episode explores with Gaussian noise at a level of its own."""

    outputs_for_each = 1

    def __init__(
        self,
        settings: config.Network,
        spaces: Spaces,
        body: Callable[[Features, int], Body],
        levels: tuple[float, float],
    ) -> None:
        super().__init__(settings, spaces, body)
        self._levels = levels

    def draw(self, outputs: jax.Array, gaussian: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`gaussian` is added as it is. There are no log-probabilities."""
        samples = jnp.tanh(outputs) + gaussian
        return jnp.where(jnp.abs(samples) > 1, jnp.sign(samples), samples), jnp.zeros(len(outputs))

    def explore(self, uniforms: Iterator[Array], starting: Callable[[], Array]) -> Iterator[Array]:
        level = None
        for noise in uniforms:
            level = noise[:, -1] = noise[:, -1] if level is None else np.where(starting(), noise[:, -1], level)
            yield noise

    def _explore(self, outputs: jax.Array, gaussian: jax.Array, level: jax.Array) -> tuple[jax.Array, jax.Array]:
        low, high = self._levels
        return self.draw(outputs, (low + (high - low) * level) * gaussian)
