"""A distribution over the actions of any space.

A sample is a vector [A]: first each box's elements, which are Gaussian and span [-1, 1], then each
discrete element as the index of its choice.
"""

import math
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from headrace.codec import Array, Arrays
from headrace.spaces import Spaces

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
GREEDY = 0.5
"""The noise that gives the most likely action."""
_NO_BOUND = 1e30  # environments write the largest float where they mean infinity


class Actions:
    """In each method, `outputs` [N, self.outputs] are the network's: the means, then the logits."""

    def __init__(self, spaces: Spaces) -> None:
        self._leaves = dict(sorted(spaces.action.items(), key=lambda item: item[1].discrete))
        leaves = self._leaves.values()
        choices = np.concatenate([np.zeros(0, int), *(leaf.choices for leaf in leaves if leaf.discrete)])
        self.continuous = sum(leaf.low.size for leaf in leaves if not leaf.discrete)
        self.size = self.continuous + len(choices)
        self.outputs = self.continuous + int(choices.sum())

        # Elements with the same number of choices are handled as one array: (sample columns, logit columns).
        starts = self.continuous + choices.cumsum() - choices
        self._groups = [
            (self.continuous + np.flatnonzero(choices == n), starts[choices == n, None] + np.arange(n))
            for n in np.unique(choices)
        ]

        low = np.concatenate([leaf.low.ravel() for leaf in leaves], dtype=np.float64)
        high = np.concatenate([leaf.high.ravel() for leaf in leaves], dtype=np.float64)
        self._low, self._high = low.astype(np.float32), high.astype(np.float32)
        low, high = low[: self.continuous], high[: self.continuous]
        bounded = (np.abs(low) < _NO_BOUND) & (np.abs(high) < _NO_BOUND)
        # Without both bounds there is no scale to go by, so the sample is only moved inside them.
        span = np.where(bounded, high, 1.0) - np.where(bounded, low, -1.0)
        self._scale = (span / 2).astype(np.float32)
        self._centre = np.where(bounded, low + span / 2, np.clip(0.0, low + 1, high - 1)).astype(np.float32)

    def sample(self, outputs: jax.Array, log_std: jax.Array, noise: jax.Array) -> jax.Array:
        """[N, A], for `noise` that is uniform on (0, 1) and shaped like `outputs`. 0.5 gives the most likely."""
        gaussian = math.sqrt(2) * jax.lax.erf_inv(2 * noise[:, : self.continuous] - 1)
        parts = [outputs[:, : self.continuous] + jnp.exp(log_std) * gaussian]
        for _, logits in self._groups:
            gumbel = -jnp.log(-jnp.log(noise[:, logits]))
            parts.append(jnp.argmax(outputs[:, logits] + gumbel, axis=-1).astype(jnp.float32))
        samples = jnp.concatenate(parts, axis=1)
        if len(self._groups) <= 1:
            return samples
        order = np.concatenate([np.arange(self.continuous), *(columns for columns, _ in self._groups)])
        return samples[:, np.argsort(order)]

    def log_prob(self, outputs: jax.Array, log_std: jax.Array, samples: jax.Array) -> jax.Array:
        """[N], for samples [N, A]."""
        deviations = (samples[:, : self.continuous] - outputs[:, : self.continuous]) * jnp.exp(-log_std)
        total = -0.5 * jnp.square(deviations).sum(-1) - (log_std + _LOG_ROOT_2PI).sum()
        for columns, logits in self._groups:
            chosen = samples[:, columns, None] == np.arange(logits.shape[1])
            total += jnp.where(chosen, jax.nn.log_softmax(outputs[:, logits]), 0.0).sum((1, 2))
        return total

    def entropy(self, outputs: jax.Array, log_std: jax.Array) -> jax.Array:
        """[N]."""
        total = jnp.full(len(outputs), (log_std + 0.5 + _LOG_ROOT_2PI).sum())
        for _, logits in self._groups:
            log_probs = jax.nn.log_softmax(outputs[:, logits])
            total -= (jnp.exp(log_probs) * log_probs).sum((1, 2))
        return total

    def to_env(self, samples: Array, xp: ModuleType = np) -> Arrays:
        """Samples [N, A] in the environment's own units, and within its bounds. An export traces this with `jnp`."""
        actions, start = {}, 0
        for key, leaf in self._leaves.items():
            columns = slice(start, start := start + leaf.low.size)
            if leaf.discrete:
                values = samples[:, columns].astype(np.int32) + leaf.low.ravel()
            else:
                values = samples[:, columns] * self._scale[columns] + self._centre[columns]
                values = xp.minimum(xp.maximum(values, self._low[columns]), self._high[columns])
                if leaf.whole:
                    values = values.round().astype(leaf.dtype)
            actions[key] = values.reshape(-1, *leaf.shape)
        return actions
