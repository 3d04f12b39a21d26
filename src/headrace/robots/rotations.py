"""Unit quaternions, as wxyz in the last axis. Leading axes broadcast."""

import numpy as np

from headrace.codec import Array

_NEXT, _LAST = [1, 2, 0], [2, 0, 1]


def _cross(a: Array, b: Array) -> Array:
    # np.cross spends longer on its axes than on the product.
    product: Array = a[..., _NEXT] * b[..., _LAST] - a[..., _LAST] * b[..., _NEXT]
    return product


def inverse(q: Array) -> Array:
    return np.concatenate([q[..., :1], -q[..., 1:]], axis=-1)


def rotate(q: Array, v: Array) -> Array:
    """From the body's frame to the world's."""
    twice = 2 * _cross(q[..., 1:], v)
    rotated: Array = v + q[..., :1] * twice + _cross(q[..., 1:], twice)
    return rotated


def unrotate(q: Array, v: Array) -> Array:
    """From the world's frame to the body's."""
    return rotate(inverse(q), v)


def multiply(a: Array, b: Array) -> Array:
    """The rotation b, and then a."""
    scalar = a[..., :1] * b[..., :1] - (a[..., 1:] * b[..., 1:]).sum(-1, keepdims=True)
    vector = a[..., :1] * b[..., 1:] + b[..., :1] * a[..., 1:] + _cross(a[..., 1:], b[..., 1:])
    return np.concatenate([scalar, vector], axis=-1)


def between(start: Array, end: Array) -> Array:
    """The shortest turn from one orientation to another, as its axis in the world times its angle."""
    turn = multiply(end, inverse(start))
    sine = np.linalg.norm(turn[..., 1:], axis=-1, keepdims=True)
    angle = 2 * np.arctan2(sine, np.abs(turn[..., :1]))
    vector: Array = turn[..., 1:] * np.copysign(angle / np.maximum(sine, 1e-12), turn[..., :1])
    return vector


def about_z(angle: Array) -> Array:
    zero = np.zeros_like(angle)
    return np.stack([np.cos(angle / 2), zero, zero, np.sin(angle / 2)], axis=-1)


def heading(q: Array) -> Array:
    """The angle about z at which the body's x axis points."""
    w, x, y, z = np.moveaxis(q, -1, 0)
    angle: Array = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
    return angle
