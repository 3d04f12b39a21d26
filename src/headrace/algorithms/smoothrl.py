"""SmoothRL: a residual on a frozen chunk policy, learned in the timeline in which it runs.

Critics learn Q(s, token, c, e) for committed actions c and execution actions e, both in bounds from the base's. The
actor minimises

    -Q  +  anchor |e - aim|^2  +  smoothness sum_i w_i |D^i (c, e)|^2

with the gradient through e alone. `aim` is the base's action or, where a human acted, theirs. D^i are the first three
differences that end in e, so they span the boundary between chunks.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from headrace.algorithms import DATA, Metrics, State
from headrace.chunks.residual import Residual, Situation, along_slots
from headrace.chunks.shapes import Shapes
from headrace.models.features import Features
from headrace.models.networks import Network, Params
from headrace.realtime_config import RealtimeConfig

Seen = tuple[Features, Features]
Batch = dict[str, Any]


class SmoothRL:
    def __init__(self, config: RealtimeConfig, shapes: Shapes) -> None:
        self.settings, self.actor = config.algorithm, Residual(config, shapes)
        example = jax.eval_shape(self._input, self.actor.example, jnp.zeros((2, self.actor.n, len(self.actor.free))))
        self._critic = Network(config.network.model_copy(update={"layer_norm": True}), example, 1, gain=0.1)
        self._optimisers = {
            "actor": optax.flatten(optax.adam(self.settings.actor_learning_rate)),
            "critic": optax.flatten(optax.adam(self.settings.learning_rate)),
        }

    def init(self, key: jax.Array) -> State:
        actor_key, *critic_keys = jax.random.split(key, 1 + self.settings.critics)
        actor, critics = self.actor.init(actor_key), list(map(self._critic.init, critic_keys))
        adam = {
            "actor": self._optimisers["actor"].init(actor["params"]),
            "critic": self._optimisers["critic"].init(critics),
        }
        return {"actor": actor, "critic": {"params": critics, "target": critics}, "optimiser": adam}

    def update(self, state: State, batch: Batch, critics_alone: jax.Array) -> tuple[State, Metrics]:
        """`batch` is as `rows.gather` gives it, with the leading axes [rounds, actor_every, sample_size]."""

        def one_round(state: State, rows: Batch) -> tuple[State, Metrics]:
            state, losses = jax.lax.scan(self._critic_step, state, rows)
            stepped, metrics = self._actor_step(state, jax.tree.map(lambda x: x[-1], rows))
            state = jax.lax.cond(critics_alone, lambda: state, lambda: stepped)
            target = optax.incremental_update(state["critic"]["params"], state["critic"]["target"], self.settings.tau)
            return state | {"critic": state["critic"] | {"target": target}}, metrics | {"critic_loss": losses.mean()}

        sample = jax.tree.map(lambda x: x[0, 0], batch["now"])
        moments = self.actor.encoder.update(state["actor"]["normaliser"], sample, DATA)
        state, metrics = jax.lax.scan(one_round, state | {"actor": state["actor"] | {"normaliser": moments}}, batch)
        return state, jax.tree.map(jnp.mean, metrics)

    def values(self, critics: list[Params], seen: Seen, execution: jax.Array) -> jax.Array:
        """[critics, N], for `execution` [N, n, m] in bounds."""
        return jnp.stack([self._critic(params, self._input(seen, execution))[:, 0] for params in critics])

    def value_of_chunk(self, state: State, now: Situation, chunk: jax.Array) -> jax.Array:
        """[N]: what the actor climbs, for whole chunks [N, slots, m] of residuals that end with the execution slots."""
        n, (situation, lag) = self.actor.n, self.actor.features(state["actor"]["normaliser"], now)
        if self.settings.gradient == "all":  # as if the actor had chosen the committed actions too
            lag = Features(chunk[:, :n].reshape(len(chunk), -1), {})
        return self.values(state["critic"]["params"], (situation, lag), chunk[:, -n:]).mean(0)

    def roughness(self, now: Situation, execution: jax.Array) -> jax.Array:
        actor = self.actor
        planned = now["reference"][:, actor.n :, actor.free] / actor.bound + execution
        path = jnp.concatenate([now["committed"][..., actor.free] / actor.bound, planned], axis=1)
        changes = along_slots(actor.differences, path)
        return jnp.square(changes).mean((0, 2)).sum() / actor.n

    def _input(self, seen: Seen, execution: jax.Array) -> Features:
        state = seen[0].joined(seen[1]) if self.settings.critic_sees_committed else seen[0]
        return state.joined(Features(execution.reshape(len(execution), -1), {}))

    def _critic_step(self, state: State, rows: Batch) -> tuple[State, jax.Array]:
        actor, critic, n = self.actor, state["critic"], self.actor.n
        now, following = (actor.features(state["actor"]["normaliser"], rows[key]) for key in ("now", "next"))
        ahead = self.values(critic["target"], following, actor(state["actor"], rows["next"])[:, -n:]).min(0)
        target, executed = rows["reward"] + rows["discount"] * ahead, self._executed(rows)
        loss, gradients = jax.value_and_grad(lambda p: jnp.square(self.values(p, now, executed) - target).mean())(
            critic["params"]
        )
        return self._descend(state, "critic", gradients), loss

    def _actor_step(self, state: State, rows: Batch) -> tuple[State, Metrics]:
        settings, now = self.settings, rows["now"]
        state = state | {"actor": state["actor"] | {"trained": jnp.ones((), bool)}}
        aim = self._executed(rows).clip(-1, 1)

        def loss(params: Params) -> tuple[jax.Array, Metrics]:
            chunk = self.actor(state["actor"] | {"params": params}, now)
            execution = chunk[:, -self.actor.n :]
            metrics = {
                "value": self.value_of_chunk(state, now, chunk).mean(),
                "anchor_loss": jnp.square(execution - aim * rows["human"][..., None]).mean(),
                "smoothness_loss": self.roughness(now, execution),
            }
            penalty = settings.anchor * metrics["anchor_loss"] + settings.smoothness * metrics["smoothness_loss"]
            return penalty - metrics["value"], metrics

        gradients, metrics = jax.grad(loss, has_aux=True)(state["actor"]["params"])
        return self._descend(state, "actor", gradients), metrics

    def _executed(self, rows: Batch) -> jax.Array:
        return self.actor.relative(rows["executed"], rows["now"]["reference"][:, self.actor.n :])

    def _descend(self, state: State, part: str, gradients: Any) -> State:
        changes, adam = self._optimisers[part].update(gradients, state["optimiser"][part])
        params = optax.apply_updates(state[part]["params"], changes)
        return state | {part: state[part] | {"params": params}, "optimiser": state["optimiser"] | {part: adam}}
