"""SAC, TD3 and FlashSAC, which differ in their policies and networks, and share all else.

Two critics learn the return of r + discount (z' - alpha log p(a' | s')), where z' is from their slowly moving targets.
The actor minimises alpha log p(a | s) - Q(s, a), and alpha moves to hold the entropy at its target. TD3 has no alpha.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from headrace import config as sections
from headrace import off_policy_config
from headrace.algorithms import DATA, Batch, Metrics, State
from headrace.algorithms.values import Values
from headrace.models import normaliser
from headrace.models.features import Encoder, Features
from headrace.models.flash_network import FlashNetwork
from headrace.models.networks import Params
from headrace.models.squashed import Body, DeterministicActor, PersistentActor, PlainBody, SquashedActor
from headrace.spaces import Spaces

Rows = dict[str, Any]


class SAC:
    Settings: type[off_policy_config.OffPolicy] = off_policy_config.SAC
    joint_batch = False
    """Whether the critics see (s, a) and (s', a') as one batch, as batch normalisation needs."""

    def __init__(self, config: sections.Config, spaces: Spaces) -> None:
        assert isinstance(config.algorithm, off_policy_config.OffPolicy)
        self.settings, self._network, self._keys = config.algorithm, config.network, list(spaces.observation)
        self.actor = self._make_actor(spaces)
        self._privileged = Encoder(spaces, config.network.normalise, privileged=True)
        seen = self.actor.example, self._privileged.example(spaces)
        example = jax.eval_shape(_with_action, seen, jnp.zeros((2, self.actor.actions.size)))
        self._critic = self._make_body(example, self.settings.atoms, self.settings.critic_hidden)
        self._values = Values(self.settings.atoms, self.settings.support)
        self._optimiser = optax.flatten(
            optax.adamw(self.settings.learning_rate, weight_decay=self.settings.weight_decay)
        )
        self._alpha_optimiser = optax.adam(self.settings.learning_rate)

    def _make_actor(self, spaces: Spaces) -> SquashedActor:
        return SquashedActor(self._network, spaces, self._make_body)

    def _make_body(self, example: Features, outputs: int, hidden: tuple[int, ...] | None = None) -> Body:
        return PlainBody(self._network.model_copy(update={"hidden": hidden or self._network.hidden}), example, outputs)

    def _noises(self, gaussian: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What `draw` is given for the next action, and for the actor's own step."""
        return gaussian[0], gaussian[1]

    def init(self, key: jax.Array) -> State:
        actor_key, noise_key, *critic_keys = jax.random.split(key, 4)
        actor, (params, statistics) = (
            self.actor.init(actor_key),
            map(list, zip(*map(self._critic.init, critic_keys), strict=True)),
        )
        log_alpha = jnp.float32(math.log(getattr(self.settings, "temperature", 1.0)))
        return {
            "actor": actor,
            "critic": {"params": params, "statistics": statistics, "target": params, "log_alpha": log_alpha},
            "privileged": self._privileged.init(),
            "returns": {"normaliser": normaliser.init(()), "largest": jnp.zeros(())},
            "optimiser": {
                "actor": self._optimiser.init(actor["params"]),
                "critic": self._optimiser.init(params),
                "alpha": self._alpha_optimiser.init(log_alpha),
                "key": jax.random.key_data(noise_key),
            },
        }

    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        """`batch` is as `ReplayDevice` makes it."""
        settings, encoder, learning = self.settings, self.actor.encoder, batch["learning"][0]
        new, now, after = ({key: batch[prefix + key] for key in self._keys} for prefix in ("new/", "", "next_"))
        moments = encoder.update(state["actor"]["normaliser"], new, DATA)
        privileged = self._privileged.update(state["privileged"], new, DATA)
        returns: Rows = {
            "normaliser": normaliser.update(state["returns"]["normaliser"], batch["new/return"], DATA),
            "largest": jnp.maximum(state["returns"]["largest"], jax.lax.pmax(jnp.abs(batch["new/return"]).max(), DATA)),
        }
        spread = jnp.maximum(jnp.sqrt(returns["normaliser"]["variance"]), returns["largest"] / settings.support)
        scale = settings.reward_scale or 1 / (spread + 1e-8)
        key, noise_key = jax.random.split(jax.random.wrap_key_data(state["optimiser"]["key"]))
        gaussian = jax.random.normal(
            jax.random.fold_in(noise_key, jax.lax.axis_index(DATA)), (2, *batch["sample"].shape)
        )
        rows = {
            "features": (encoder(moments, now), self._privileged(privileged, now)),
            "following": (encoder(moments, after), self._privileged(privileged, after)),
            "noises": self._noises(gaussian),
            "reward": scale * batch["reward"],
            "sample": batch["sample"],
            "discount": batch["discount"],
        }
        rounds = settings.gradient_steps // settings.actor_every
        steps = rounds, settings.actor_every, len(batch["reward"]) // settings.gradient_steps
        rows = jax.tree.map(lambda x: x.reshape(*steps, *x.shape[1:]), rows)

        def one_round(state: State, rows: Rows) -> tuple[State, Metrics]:
            state, metrics = jax.lax.scan(self._critic_step, state, rows)
            state, more = self._actor_step(state, jax.tree.map(lambda x: x[-1], rows))
            return state, jax.tree.map(jnp.mean, metrics) | more

        def learn(state: State) -> tuple[State, Metrics]:
            state, metrics = jax.lax.scan(one_round, state, rows)
            return state, jax.lax.pmean(jax.tree.map(jnp.mean, metrics), DATA)

        def wait(state: State) -> tuple[State, Metrics]:
            return state, dict.fromkeys(("critic_loss", "value", "entropy", "alpha"), jnp.float32(jnp.nan))

        actor = state["actor"] | {"normaliser": moments, "random": state["actor"]["random"] * ~learning}
        optimiser = state["optimiser"] | {"key": jax.random.key_data(key)}
        state = state | {"actor": actor, "privileged": privileged, "returns": returns, "optimiser": optimiser}
        state, metrics = jax.lax.cond(learning, learn, wait, state)
        return state, metrics | {"value": metrics["value"] / scale, "reward_scale": jnp.float32(scale)}

    def _critics(self, params: list[Params], statistics: list[Params], features: Features, training: bool) -> Any:
        """Outputs [2, N, atoms], and the statistics."""
        outputs, updated = zip(
            *(self._critic(*one, features, training) for one in zip(params, statistics, strict=True)), strict=True
        )
        return jnp.stack(outputs), list(updated)

    def _critic_step(self, state: State, rows: Rows) -> tuple[State, Metrics]:
        actor, critic, values, count = state["actor"], state["critic"], self._values, len(rows["reward"])
        outputs, _ = self.actor.body(actor["params"], actor["statistics"], rows["following"][0], training=False)
        action, log_prob = self.actor.draw(outputs, rows["noises"][0])
        now, following = _with_action(rows["features"], rows["sample"]), _with_action(rows["following"], action)
        if self.joint_batch:
            now = following = jax.tree.map(lambda *halves: jnp.concatenate(halves), now, following)
        ahead = self._critics(critic["target"], critic["statistics"], following, training=True)[0][:, -count:]
        reward = rows["reward"] - rows["discount"] * jnp.exp(critic["log_alpha"]) * log_prob
        if self.settings.critics == "lower":
            first, second = values.mean(ahead)
            ahead = jnp.where((first < second)[:, None], ahead[0], ahead[1])[None]
        target = jnp.stack([values.target(one, reward, rows["discount"]) for one in ahead])

        def loss(params: list[Params]) -> tuple[jax.Array, Any]:
            outputs, statistics = self._critics(params, critic["statistics"], now, training=True)
            return values.loss(outputs[:, :count], target).mean(), statistics

        (value, statistics), gradients = jax.value_and_grad(loss, has_aux=True)(critic["params"])
        params, adam = _descend(self._optimiser, critic["params"], gradients, state["optimiser"]["critic"])
        params = list(map(self._critic.constrain, params))
        averaged = optax.incremental_update(params, critic["target"], self.settings.tau)
        critic = critic | {"params": params, "statistics": jax.lax.pmean(statistics, DATA), "target": averaged}
        return state | {"critic": critic, "optimiser": state["optimiser"] | {"critic": adam}}, {"critic_loss": value}

    def _actor_step(self, state: State, rows: Rows) -> tuple[State, Metrics]:
        actor, critic, optimiser = state["actor"], state["critic"], state["optimiser"]
        alpha = jnp.exp(critic["log_alpha"])

        def loss(params: Params) -> tuple[jax.Array, Any]:
            outputs, statistics = self.actor.body(params, actor["statistics"], rows["features"][0], training=True)
            action, log_prob = self.actor.draw(outputs, rows["noises"][1])
            judged, _ = self._critics(
                critic["params"], critic["statistics"], _with_action(rows["features"], action), False
            )
            both = self._values.mean(judged)
            value = (jnp.minimum(*both) if self.settings.critics == "lower" else both).mean()
            return alpha * log_prob.mean() - value, (statistics, {"value": value, "entropy": -log_prob.mean()})

        gradients, (statistics, metrics) = jax.grad(loss, has_aux=True)(actor["params"])
        params, adam = _descend(self._optimiser, actor["params"], gradients, optimiser["actor"])
        excess = metrics["entropy"] - getattr(self.settings, "target_entropy", 0.0) * self.actor.actions.size
        log_alpha, alpha_adam = _descend(self._alpha_optimiser, critic["log_alpha"], alpha * excess, optimiser["alpha"])
        return state | {
            "actor": actor
            | {"params": self.actor.body.constrain(params), "statistics": jax.lax.pmean(statistics, DATA)},
            "critic": critic | {"log_alpha": log_alpha},
            "optimiser": optimiser | {"actor": adam, "alpha": alpha_adam},
        }, metrics | {"alpha": alpha}


class TD3(SAC):
    """Its log-probabilities are all 0, so alpha has no effect, and never moves."""

    Settings = off_policy_config.TD3
    settings: off_policy_config.TD3

    def _make_actor(self, spaces: Spaces) -> SquashedActor:
        levels = self.settings.least_noise, self.settings.most_noise
        return DeterministicActor(self._network, spaces, self._make_body, levels)

    def _noises(self, gaussian: jax.Array) -> tuple[jax.Array, jax.Array]:
        most = self.settings.target_noise_clip
        return (self.settings.target_noise * gaussian[0]).clip(-most, most), jnp.zeros_like(gaussian[1])


class FlashSAC(SAC):
    Settings = off_policy_config.FlashSAC
    joint_batch = True

    def _make_actor(self, spaces: Spaces) -> SquashedActor:
        return PersistentActor(self._network, spaces, self._make_body, log_stds=(-10, 2))

    def _make_body(self, example: Features, outputs: int, hidden: tuple[int, ...] | None = None) -> Body:
        return FlashNetwork(example, outputs, hidden or self._network.hidden)


def _with_action(seen: tuple[Features, Features], action: jax.Array) -> Features:
    """A critic's input, from the policy's features and the privileged ones."""
    return seen[0].joined(seen[1]).joined(Features(action, {}))


def _descend(optimiser: Any, params: Any, gradients: Any, state: Any) -> tuple[Any, Any]:
    changes, state = optimiser.update(jax.lax.pmean(gradients, DATA), state, params)
    return optax.apply_updates(params, changes), state
