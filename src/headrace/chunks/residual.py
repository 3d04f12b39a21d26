"""The bounded residual, as pure functions of its weights."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from headrace.chunks.shapes import Shapes, shrink, shrunk_shape
from headrace.codec import Array, Arrays
from headrace.errors import InputError
from headrace.models import noise
from headrace.models.actor import Weights
from headrace.models.features import Encoder, Features
from headrace.models.networks import Network
from headrace.realtime_config import RealtimeConfig
from headrace.spaces import Spaces

_DEFAULT_BOUND, _FAR, _TREND_DEGREE = 0.02, 10.0, 5
Situation = Mapping[str, Any]
"""What a decision knows: `obs/...`, `reference` [2n, d] and `committed` [n, d], with or without a leading axis."""


class Residual:
    """e = reference[n:2n] + bound r, for the wish u = tanh(f(s, token, c, reference)), where f is 0 at first.

    r is the nearest to u that smoothly continues c. In bounds, with t a polynomial through reference[:2n], the
    offset x = e - t minimises

        |x - u|^2 + smoothing sum_i w_i |D^i (c - t[:n], x)|^2

    which makes it linear in all three. A network cannot learn that join as finely as a smooth base needs. Until the
    actor's first step r = u, so that an untrained actor is the base.

    Only the parts of an action that have a bound are learned, and `m` counts those.
    """

    def __init__(self, config: RealtimeConfig, shapes: Shapes) -> None:
        settings, action = config.algorithm, shapes.action
        if len(settings.bound) not in (0, 1, shapes.width):
            raise InputError(f"algorithm.bound has {len(settings.bound)} values, but an action has {shapes.width}")
        bound = np.broadcast_to(settings.bound or _DEFAULT_BOUND * (action.high - action.low), shapes.width)
        self.free, self.n = np.flatnonzero(bound), config.timing.window
        self.bound: Array = bound[self.free].astype(np.float32)
        self._side, self._width = settings.image_side, shapes.width
        self._noise, self._noise_frames = settings.noise, settings.noise_seconds * config.timing.rate_hz

        def box(shape: tuple[int, ...]) -> gym.spaces.Box:
            return gym.spaces.Box(-np.inf, np.inf, shape)

        boxes = {"reference": box((2, shapes.width))} | (
            {"token": box((shapes.token_size,))} if shapes.token_size else {}
        )
        self._names = [name for name, leaf in shapes.leaves.items() if leaf.dtype != np.uint8 or not shapes.token_size]
        for name in self._names:
            leaf = shapes.leaves[name]
            image = leaf.dtype == np.uint8 and gym.spaces.Box(0, 255, shrunk_shape(leaf.shape, self._side), np.uint8)
            boxes[f"robot/{name}"] = image or box(leaf.shape)
        spaces = Spaces(gym.spaces.Dict(dict(boxes)), shapes.spaces.action_space)
        self.encoder = Encoder(spaces, config.network.normalise)
        self.blank = self.situation(
            shapes.blank(), np.zeros(shapes.token_size), *np.zeros((2, 2 * self.n, shapes.width))
        )
        self.example: Any = jax.eval_shape(
            lambda rows: self.features(self.encoder.init(), rows), {k: np.stack([v, v]) for k, v in self.blank.items()}
        )
        self._slots = 2 * self.n if settings.gradient == "all" else self.n
        self._network = Network(
            config.network, jax.eval_shape(Features.joined, *self.example), self._slots * len(self.free), 0.0
        )
        # Velocities and deltas are a first difference of the position already.
        orders = enumerate(settings.smoothness_orders, config.base.action_mode == "position")
        steps = (np.sqrt(weight) * np.diff(np.eye(2 * self.n), order, axis=0)[-self.n :] for order, weight in orders)
        self.differences: Array = np.concatenate(list(steps))
        """[rows, 2n]: the weighted differences of (c, e) that end in e."""
        before, after = np.split(np.sqrt(settings.smoothing) * self.differences, 2, axis=1)
        self._join = np.linalg.solve(np.eye(self.n) + after.T @ after, np.hstack([-after.T @ before, np.eye(self.n)]))
        powers = np.vander(np.linspace(-1, 1, 2 * self.n), _TREND_DEGREE + 1)
        self._off_trend = np.eye(2 * self.n) - powers @ np.linalg.pinv(powers)
        self._custom = config.network.factory is not None

    def situation(self, observation: Arrays, token: Array, reference: Array, committed: Array) -> Arrays:
        """With a token, images are left out: the base has seen them already."""
        seen = {name: observation[name] for name in self._names}
        reference, committed = reference[: 2 * self.n].astype(np.float32), committed[: self.n].astype(np.float32)
        arrays = {f"obs/robot/{name}": shrink(a, self._side) if a.dtype == np.uint8 else a for name, a in seen.items()}
        # Where the base is going, and how fast. The rest of its chunk tells a critic little, and is easy to overfit.
        arrays["obs/reference"] = np.stack([reference[self.n], reference[-1] - reference[self.n - 1]])
        arrays |= {"obs/token": token.astype(np.float32)} if token.size else {}
        return arrays | {"reference": reference, "committed": committed}

    def init(self, key: jax.Array) -> Weights:
        params: Weights = {"network": self._network.init(key)}
        # The built-in network's last layer starts at 0. For any other, a gate does.
        params |= {"gate": jnp.zeros(())} if self._custom else {}
        return {"params": params, "normaliser": self.encoder.init(), "trained": jnp.zeros((), bool)}

    def shapes(self) -> Weights:
        return dict(jax.eval_shape(lambda: self.init(jax.random.key(0))))

    def relative(self, actions: Any, reference: Any, most: float = _FAR) -> jax.Array:
        """[N, slots, m]: how far actions are from the base's, in bounds."""
        return jnp.clip((actions - reference)[..., self.free] / self.bound, -most, most)

    def features(self, moments: Weights, rows: Situation) -> tuple[Features, Features]:
        """Of all but the committed actions, and of those."""
        lag = self.relative(rows["committed"], rows["reference"][:, : self.n])
        return self.encoder(moments, rows), Features(lag.reshape(len(lag), -1), {})

    def __call__(self, weights: Weights, rows: Situation, noise: Any = 0.0) -> jax.Array:
        """[N, slots, m], in bounds. Its last n slots are the execution ones."""
        params, n, features = weights["params"], self.n, self.features(weights["normaliser"], rows)
        outputs = self._network(params["network"], Features.joined(*features)) * params.get("gate", 1.0)
        wishes = jnp.tanh(outputs).reshape(len(outputs), self._slots, -1)
        lag, wish = features[1].vector.reshape(len(outputs), n, -1), wishes[:, -n:] + noise
        wobble = along_slots(self._off_trend, self.relative(rows["reference"], rows["reference"][:, :1], jnp.inf))
        joined = along_slots(self._join, jnp.concatenate([lag + wobble[:, :n], wish], axis=1)) - wobble[:, n:]
        return wishes.at[:, -n:].set(jnp.where(weights["trained"], joined, wish).clip(-1, 1))

    def exploration(self, seed: int, decision: int) -> Array:
        """[n, m], in bounds: Gaussian noise that is smooth over the whole episode, and needs no state.

        It is white noise at knots in time, under a Gaussian kernel that is scaled to keep the variance.
        """
        times = ((decision + 1) * self.n + np.arange(self.n)) / self._noise_frames
        knots = np.arange(int(times[0]) - 3, int(times[-1]) + 5)
        state = noise.split(np.array([seed], np.uint64), np.zeros(1))
        numbers = (knots[:, None, None] + 3) * (2 * len(self.free)) + np.arange(2 * len(self.free)).reshape(2, -1)
        radius, angle = noise.to_unit(noise.split(state, numbers)).swapaxes(0, 1)
        kernel = np.exp(-np.square(times[:, None] - knots))
        kernel /= np.linalg.norm(kernel, axis=1, keepdims=True)
        smooth: Array = self._noise * kernel @ (np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle))
        return smooth.astype(np.float32)

    def apply(self, chunk: Array, residual: Array) -> Array:
        """The base's chunk, with a residual [n, m] in its execution slots, which fades over the next n."""
        n, chunk = self.n, chunk.astype(np.float64)
        offsets = self.bound * residual
        fading = offsets[-1] * np.linspace(1, 0, n + 1)[1:, None]
        chunk[n : 3 * n, self.free] += np.concatenate([offsets, fading])[: len(chunk) - n]
        return chunk


def along_slots(matrix: Array, actions: jax.Array) -> jax.Array:
    """For actions [N, slots, m]. An accelerator's usual rounding would be rougher than the motion."""
    return jnp.einsum("ij,bjm->bim", matrix, actions, precision="highest")
