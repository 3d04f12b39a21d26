"""FlashSAC's network: residual blocks with batch normalisation, and weights of a fixed length."""

import math

import jax
import jax.numpy as jnp

from headrace.errors import InputError
from headrace.models.features import Features
from headrace.models.networks import Params

_MOMENTUM, _EPSILON, _WIDENING = 0.99, 1e-5, 4


class FlashNetwork:
    """BN, a linear map, blocks of x + ReLU(BN(W2 ReLU(BN(W1 x)))), RMSNorm, and a linear map with a bias.

    A batch norm's parameters are [2, width], its scale and its shift, and its statistics are its mean and variance.
    """

    def __init__(self, example: Features, outputs: int, hidden: tuple[int, ...]) -> None:
        if example.images or len(set(hidden)) != 1:
            raise InputError("flashsac takes no images, and its hidden widths, one for each block, must be equal")
        width, inputs, self._blocks = hidden[0], example.vector.shape[1], len(hidden)
        self._matrices = {"embed": (inputs, width), "head": (width, outputs)}
        self._norms = {"input": inputs}
        for block in range(self._blocks):
            self._matrices |= {f"{block}.up": (width, _WIDENING * width), f"{block}.down": (_WIDENING * width, width)}
            self._norms |= {f"{block}.up": _WIDENING * width, f"{block}.down": width}

    def init(self, key: jax.Array) -> tuple[Params, Params]:
        """Its parameters and its statistics."""
        draw, keys = jax.nn.initializers.orthogonal(), jax.random.split(key, len(self._matrices))
        params = {
            f"{name}.matrix": draw(key, shape) for key, (name, shape) in zip(keys, self._matrices.items(), strict=True)
        }
        params |= {f"{name}.norm": jnp.stack([jnp.ones(n), jnp.zeros(n)]) for name, n in self._norms.items()}
        width, outputs = self._matrices["head"]
        params |= {"final.norm": jnp.ones((1, width)), "head.bias": jnp.zeros(outputs)}
        return self.constrain(params), {name: jnp.stack([jnp.zeros(n), jnp.ones(n)]) for name, n in self._norms.items()}

    def __call__(
        self, params: Params, statistics: Params, features: Features, training: bool
    ) -> tuple[jax.Array, Params]:
        updated = dict(statistics)

        def normalise(name: str, x: jax.Array) -> jax.Array:
            mean, variance = (x.mean(0), x.var(0)) if training else statistics[name]
            if training:
                updated[name] = _MOMENTUM * statistics[name] + (1 - _MOMENTUM) * jnp.stack([mean, variance])
            scale, shift = params[f"{name}.norm"]
            normalised: jax.Array = (x - mean) * (scale * jax.lax.rsqrt(variance + _EPSILON)) + shift
            return normalised

        x = normalise("input", features.vector) @ params["embed.matrix"]
        for block in range(self._blocks):
            inner = x
            for name in f"{block}.up", f"{block}.down":
                inner = jax.nn.relu(normalise(name, inner @ params[f"{name}.matrix"]))
            x += inner
        x *= params["final.norm"] * jax.lax.rsqrt(jnp.square(x).mean(1, keepdims=True) + _EPSILON)
        return x @ params["head.matrix"] + params["head.bias"], updated

    def constrain(self, params: Params) -> Params:
        """Each unit's incoming weights get the length 1, and each norm's parameters the root of its width."""

        def fix(name: str, array: jax.Array) -> jax.Array:
            if name.endswith(".matrix"):
                return array * jax.lax.rsqrt(jnp.square(array).sum(0) + 1e-16)
            return array * math.sqrt(array.shape[1]) / jnp.linalg.norm(array) if name.endswith(".norm") else array

        return {name: fix(name, array) for name, array in params.items()}
