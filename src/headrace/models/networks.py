"""The built-in network, and any flax module as a pure function of its parameters."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
from flax import nnx

from headrace import config, plugins
from headrace.errors import InputError, one_line
from headrace.models.features import Features

Params: TypeAlias = dict[str, jax.Array]


def _scaled(gain: float) -> Any:
    return nnx.initializers.variance_scaling(gain**2, "fan_in", "uniform")


def convolve_by_patches(layer: Any, x: jax.Array) -> jax.Array:
    """What the unpadded `nnx.Conv` gives, as one matrix product. Its stride must divide its square kernel.

    On a CPU, XLA takes 15 times as long over a real convolution's gradient if that is inside a loop.
    """

    def in_blocks(array: jax.Array) -> jax.Array:
        """[N, H, W, C] as [N, H / stride, W / stride, stride * stride * C], in which the stride is 1."""
        rows, columns = array.shape[1] // stride, array.shape[2] // stride
        array = array[:, : rows * stride, : columns * stride].reshape(len(array), rows, stride, columns, -1)
        return array.swapaxes(2, 3).reshape(len(array), rows, columns, -1)

    stride = layer.strides
    x, kernel = in_blocks(x), in_blocks(jnp.moveaxis(layer.kernel[...], -1, 0))
    size = kernel.shape[1]
    height, width = x.shape[1] - size + 1, x.shape[2] - size + 1
    patches = [x[:, down : down + height, across : across + width] for down in range(size) for across in range(size)]
    output: jax.Array = jnp.concatenate(patches, axis=-1) @ kernel.reshape(len(kernel), -1).T + layer.bias[...]
    return output


class Convolutions(nnx.Module):
    """The encoder of Mnih et al. (2015), with smaller strides for small images."""

    width = 256

    def __init__(self, shape: tuple[int, ...], rngs: nnx.Rngs) -> None:
        *sides, channels = shape
        layers = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if min(sides) >= 36 else [(16, 3, 1), (32, 4, 2)]
        init = _scaled(math.sqrt(2))
        self.layers: nnx.List[nnx.Conv] = nnx.List()
        for width, size, stride in layers:
            self.layers.append(
                nnx.Conv(channels, width, (size, size), stride, padding="VALID", kernel_init=init, rngs=rngs)
            )
            channels, sides = width, [(side - size) // stride + 1 for side in sides]
        self.output = nnx.Linear(math.prod(sides) * channels, self.width, kernel_init=init, rngs=rngs)

    def __call__(self, image: jax.Array) -> jax.Array:
        x = image / 255
        for layer in self.layers:
            x = jax.nn.relu(convolve_by_patches(layer, x) if jax.default_backend() == "cpu" else layer(x))
        return jax.nn.relu(self.output(x.reshape(len(x), -1)))


class Perceptron(nnx.Module):
    """Hidden layers over the vector and the encoded images."""

    def __init__(self, example: Features, outputs: int, rngs: nnx.Rngs, settings: config.Network, gain: float) -> None:
        self.encoders = nnx.List([Convolutions(image.shape[1:], rngs) for _, image in sorted(example.images.items())])
        widths = [example.vector.shape[1] + Convolutions.width * len(example.images), *settings.hidden]
        init = _scaled(math.sqrt(2))
        self.hidden = nnx.List([nnx.Linear(*pair, kernel_init=init, rngs=rngs) for pair in pairwise(widths)])
        self.output = nnx.Linear(widths[-1], outputs, kernel_init=_scaled(gain), rngs=rngs)
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for width in settings.hidden if settings.layer_norm])
        self.activation = settings.activation

    def __call__(self, features: Features) -> jax.Array:
        images = [
            encoder(image) for encoder, (_, image) in zip(self.encoders, sorted(features.images.items()), strict=True)
        ]
        x = jnp.concatenate([features.vector, *images], axis=1)
        for index, layer in enumerate(self.hidden):
            x = getattr(jax.nn, self.activation)(self.norms[index](layer(x)) if len(self.norms) else layer(x))
        return self.output(x)


class Network:
    """Features to [N, outputs]. `gain` is the scale of the built-in network's first outputs."""

    _graph: Any

    def __init__(self, settings: config.Network, example: Features, outputs: int, gain: float) -> None:
        self._make: Callable[[nnx.Rngs], nnx.Module]
        if settings.factory is None:
            self._make = lambda rngs: Perceptron(example, outputs, rngs, settings, gain)
            self._trace()
            return
        factory = plugins.load(settings.factory, "network.factory")
        self._make = lambda rngs: factory(example, outputs, rngs)
        try:
            shape = jax.eval_shape(self.__call__, self._trace(), example).shape
        except Exception as error:
            raise InputError(f"network.factory: {one_line(error)}") from error
        if shape != (expected := (len(example.vector), outputs)):
            raise InputError(f"network.factory: the network gave shape {shape}, but {expected} was expected")

    def init(self, key: jax.Array) -> Params:
        self._graph, params, others = cast(Any, nnx.split(self._make(nnx.Rngs(key)), nnx.Param, ...))
        if names := [".".join(map(str, path)) for path, _ in nnx.to_flat_state(others)]:
            raise InputError(f"the network may hold only nnx.Param variables, but {names[0]} is not one")
        leaves, self._structure = jax.tree.flatten(params)
        self._names = [".".join(map(str, path)).replace("/", ".") for path, _ in nnx.to_flat_state(params)]
        return dict(zip(self._names, leaves, strict=True))

    def __call__(self, params: Params, features: Features) -> jax.Array:
        module: Any = nnx.merge(
            self._graph, jax.tree.unflatten(self._structure, [params[name] for name in self._names])
        )
        outputs: jax.Array = module(features)
        return outputs

    def _trace(self) -> Any:
        """Finds the module's structure without computing its parameters."""
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))
