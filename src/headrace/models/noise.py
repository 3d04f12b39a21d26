"""The randomness of actions, as a pure function of (seed, slot, step).

It is made with NumPy, many steps at a time. Drawing it inside the policy's program would double the
time of a small network.
"""

from collections.abc import Iterator
from itertools import count

import numpy as np

from headrace.codec import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_VALUES_AT_A_TIME = 8192


def split(states: Array, numbers: Array) -> Array:
    """Output `numbers` of the SplitMix64 generators (Steele et al., 2014) that have these states."""
    x = states + (numbers.astype(np.uint64) + np.uint64(1)) * _GOLDEN
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = x ^ (x >> 31)
    return mixed


def to_unit(bits: Array) -> Array:
    """Random uint64 as float32 that are uniform on (0, 1), and never either end."""
    values: Array = ((bits >> 41).astype(np.float32) + 0.5) * 2.0**-23
    return values


def uniform(seed: int, slots: Array, first_step: int, width: int) -> Iterator[Array]:
    """For each step in turn, float32 [slots, width] that are uniform on (0, 1)."""
    states = split(split(np.array([seed], np.uint64), np.zeros(1)), slots)
    steps = max(1, _VALUES_AT_A_TIME // (len(slots) * width))
    for start in count(first_step, steps):
        numbers = np.arange(start * width, (start + steps) * width).reshape(steps, 1, width)
        yield from to_unit(split(states[:, None], numbers))
