"""Your own algorithm. From this folder:

headrace train ppo --env.id CartPole-v1 --algorithm.name reinforce:Reinforce --algorithm.max_staleness 0
"""

import jax
import jax.numpy as jnp
import optax

from headrace import config
from headrace.algorithms import DATA, Batch, Metrics, State, returns
from headrace.models.actor import Actor, Weights
from headrace.spaces import Spaces


class Reinforce:
    class Settings(config.Algorithm):
        step_size: float = config.key(0.01, "Adam's step size.", gt=0)

    def __init__(self, run: config.Config, spaces: Spaces) -> None:
        self.actor = Actor(run.network, spaces)
        self.observed, self.optimiser = list(spaces.observation), optax.adam(run.algorithm.step_size)

    def init(self, key: jax.Array) -> State:
        actor = self.actor.init(key)
        return {"actor": actor, "optimiser": self.optimiser.init(actor["params"])}

    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        actor, zeros = self.actor, jnp.zeros_like(batch["reward"])
        to_go = returns.advantages(batch["reward"], zeros, zeros, batch["terminated"], batch["ended"], 0.99, 1.0)
        advantage = (to_go - to_go.mean(0)).ravel()
        rows = {key: jax.lax.collapse(batch[key], 0, 2) for key in [*self.observed, "sample"]}
        moments = actor.encoder.update(state["actor"]["normaliser"], rows, DATA)

        def loss(params: Weights) -> jax.Array:
            distribution = actor.distribution(params, actor.encoder(moments, rows))
            return -(advantage * actor.actions.log_prob(*distribution, rows["sample"])).mean()

        params = state["actor"]["params"]
        value, gradients = jax.lax.pmean(jax.value_and_grad(loss)(params), DATA)
        steps, optimiser = self.optimiser.update(gradients, state["optimiser"])
        weights = {"params": optax.apply_updates(params, steps), "normaliser": moments}
        return {"actor": weights, "optimiser": optimiser}, {"loss": value}
