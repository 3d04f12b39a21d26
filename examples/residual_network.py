"""Your own network. From this folder:

headrace train cartpole --network.factory residual_network:Residual
"""

import jax
from flax import nnx

from headrace.models.features import Features


class Residual(nnx.Module):
    """Made once for the actor and once for the critic. `example` gives the shapes of the input."""

    def __init__(self, example: Features, outputs: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(example.vector.shape[1], 64, rngs=rngs)
        self.block = nnx.Sequential(nnx.LayerNorm(64, rngs=rngs), nnx.Linear(64, 64, rngs=rngs), nnx.relu)
        self.output = nnx.Linear(64, outputs, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, features: Features) -> jax.Array:
        x = self.embed(features.vector)
        return self.output(x + self.block(x))
