"""Running means and variances."""

from typing import TypeAlias

import jax
import jax.numpy as jnp

Moments: TypeAlias = dict[str, jax.Array]
_EPSILON = 1e-8


def init(shape: tuple[int, ...]) -> Moments:
    return {"count": jnp.zeros(()), "mean": jnp.zeros(shape), "variance": jnp.ones(shape)}


def update(moments: Moments, values: jax.Array, axis_name: str) -> Moments:
    """Takes in `values` [N, ...] from each device along `axis_name` (Chan et al.'s pairwise formula)."""
    mean = jax.lax.pmean(values.mean(0), axis_name)
    variance = jax.lax.pmean(jnp.square(values - mean).mean(0), axis_name)
    added = len(values) * jax.lax.axis_size(axis_name)
    count = moments["count"] + added
    share, shift = added / count, mean - moments["mean"]
    return {
        "count": count,
        "mean": moments["mean"] + share * shift,
        "variance": (1 - share) * (moments["variance"] + share * jnp.square(shift)) + share * variance,
    }


def _scale(moments: Moments) -> jax.Array:
    return jnp.sqrt(moments["variance"] + _EPSILON)


def standardise(moments: Moments, values: jax.Array) -> jax.Array:
    return (values - moments["mean"]) / _scale(moments)


def restore(moments: Moments, standardised: jax.Array) -> jax.Array:
    return standardised * _scale(moments) + moments["mean"]
