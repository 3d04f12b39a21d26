"""Observations of any space as what a network takes: one vector, and any images."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from headrace.models import normaliser
from headrace.models.normaliser import Moments
from headrace.spaces import Leaf, Spaces

_MIN_IMAGE_SIDE = 8
_CLIP = 10.0


class Features(NamedTuple):
    vector: jax.Array
    """[N, D] float32: the boxes, standardised, then each discrete value one-hot. D may be 0."""
    images: dict[str, jax.Array]
    """[N, height, width, channels] uint8, by observation key."""

    def joined(self, other: "Features") -> "Features":
        return Features(jnp.concatenate([self.vector, other.vector], axis=1), self.images | other.images)


def _image_axes(leaf: Leaf) -> tuple[int, ...] | None:
    """For an image, its height and width axes. Any others are channels or stacked frames."""
    shape = leaf.shape
    if leaf.dtype != np.uint8 or not 2 <= len(shape) <= 4:
        return None
    channels_last = len(shape) == 4 or (len(shape) == 3 and shape[2] <= shape[0])
    axes = (len(shape) - 2 - channels_last, len(shape) - 1 - channels_last)
    return axes if min(shape[axis] for axis in axes) >= _MIN_IMAGE_SIDE else None


class Encoder:
    """Of the parts of an observation that the policy sees or, if `privileged`, of the others, which may be none."""

    def __init__(self, spaces: Spaces, normalise: bool, privileged: bool = False) -> None:
        leaves = {key: leaf for key, leaf in spaces.observation.items() if leaf.privileged == privileged}
        self._images = {key: axes for key, leaf in leaves.items() if (axes := _image_axes(leaf))}
        self._discrete = {key: leaf for key, leaf in leaves.items() if leaf.discrete}
        self._boxes = {key: leaf for key, leaf in leaves.items() if not leaf.discrete and key not in self._images}
        self._normalise = normalise and bool(self._boxes)

    def init(self) -> Moments:
        """The normaliser's statistics, which are empty if there is nothing to normalise."""
        size = sum(leaf.low.size for leaf in self._boxes.values())
        return normaliser.init((size,)) if self._normalise else {}

    def example(self, spaces: Spaces) -> Features:
        """The shapes of the features of two observations."""
        features: Features = jax.eval_shape(lambda values: self(self.init(), values), spaces.empty_observation(2))
        return features

    def update(self, moments: Moments, observation: Mapping[str, Any], axis_name: str) -> Moments:
        return normaliser.update(moments, self._joined_boxes(observation), axis_name) if self._normalise else {}

    def __call__(self, moments: Moments, observation: Mapping[str, Any]) -> Features:
        """Each observation array is [N, ...]."""
        parts = [jnp.zeros((len(next(iter(observation.values()))), 0))]
        if self._boxes:
            boxes = self._joined_boxes(observation)
            parts.append(normaliser.standardise(moments, boxes).clip(-_CLIP, _CLIP) if self._normalise else boxes)
        for key, leaf in self._discrete.items():
            owner = np.repeat(np.arange(leaf.low.size), leaf.choices)
            values = np.concatenate([np.arange(n) + low for n, low in zip(leaf.choices, leaf.low.flat, strict=True)])
            parts.append((_rows(observation[key])[:, owner] == values).astype(jnp.float32))
        images = {}
        for key, axes in self._images.items():
            image = jnp.moveaxis(observation[key], [axis + 1 for axis in axes], (1, 2))
            images[key] = image.reshape(*image.shape[:3], -1)
        return Features(jnp.concatenate(parts, axis=1), images)

    def _joined_boxes(self, observation: Mapping[str, Any]) -> jax.Array:
        return jnp.concatenate([_rows(observation[key]) for key in self._boxes], axis=1, dtype=jnp.float32)


def _rows(array: jax.Array) -> jax.Array:
    return array.reshape(len(array), -1)
