"""What the policy-gradient algorithms share."""

import jax
import jax.numpy as jnp

_MAX_LOG_RATIO = 20.0


def ratio(log_top: jax.Array, log_bottom: jax.Array) -> jax.Array:
    return jnp.exp((log_top - log_bottom).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO))


def clipped_loss(ratio: jax.Array, advantage: jax.Array, low: float, high: float) -> jax.Array:
    """-min(r A, clip(r, 1 - low, 1 + high) A)."""
    return -jnp.minimum(ratio * advantage, ratio.clip(1 - low, 1 + high) * advantage)


def annealed(progress: jax.Array) -> jax.Array:
    """A learning rate's factor: from 1 down to a tenth, where it stays once `progress` reaches 1."""
    return 1 - 0.9 * jnp.minimum(progress, 1.0)
