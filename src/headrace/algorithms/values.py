"""A critic's outputs as a distribution over returns (Bellemare et al., 2017), or with one atom as a plain value."""

import jax
import jax.numpy as jnp
import numpy as np


class Values:
    """`outputs` are [..., atoms]: the logits of returns that are spread evenly over [-support, support]."""

    def __init__(self, atoms: int, support: float) -> None:
        self._atoms, self._support = atoms, support
        self._returns = np.linspace(-support, support, atoms, dtype=np.float32)

    def mean(self, outputs: jax.Array) -> jax.Array:
        return outputs[..., 0] if self._atoms == 1 else (jax.nn.softmax(outputs) * self._returns).sum(-1)

    def target(self, outputs: jax.Array, reward: jax.Array, discount: jax.Array) -> jax.Array:
        """reward + discount z, for `outputs` [N, atoms]. Each atom's probability goes to its new neighbours."""
        if self._atoms == 1:
            return reward[:, None] + discount[:, None] * outputs
        moved = (reward[:, None] + discount[:, None] * self._returns).clip(-self._support, self._support)
        place = (moved + self._support) * ((self._atoms - 1) / (2 * self._support))
        lower = jnp.minimum(place.astype(jnp.int32), self._atoms - 2)
        shares, rows = jax.nn.softmax(outputs), jnp.arange(len(outputs))[:, None]
        upward = shares * (place - lower)
        return jnp.zeros_like(shares).at[rows, lower].add(shares - upward).at[rows, lower + 1].add(upward)

    def loss(self, outputs: jax.Array, target: jax.Array) -> jax.Array:
        """The cross-entropy of each row, or half its squared error."""
        if self._atoms == 1:
            return 0.5 * jnp.square(outputs - target)[..., 0]
        return -(target * jax.nn.log_softmax(outputs)).sum(-1)
