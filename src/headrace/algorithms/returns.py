"""Advantages from rewards and values."""

import jax
import jax.numpy as jnp


def advantages(
    rewards: jax.Array,
    values: jax.Array,
    next_values: jax.Array,
    terminated: jax.Array,
    ended: jax.Array,
    gamma: float,
    decay: float,
    weights: jax.Array | float = 1.0,
) -> jax.Array:
    """GAE or, with importance weights, V-trace with rho = c = `weights`. All arrays are [B, T].

        delta_t = r_t + gamma (1 - terminated_t) V(next_t) - V(s_t)
        A_t = w_t (delta_t + gamma decay (1 - ended_t) A_t+1)

    The value target is A + V. Where an episode ended, `next_values` is the value of its final
    observation: a time limit bootstraps from it, a termination does not, and the trace stops at both.
    """
    deltas = weights * (rewards + gamma * jnp.where(terminated, 0.0, next_values) - values)
    carries = weights * jnp.where(ended, 0.0, gamma * decay)

    def back(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        advantage = step[0] + step[1] * later
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros(len(rewards)), (deltas.T, carries.T), reverse=True)[1].T
