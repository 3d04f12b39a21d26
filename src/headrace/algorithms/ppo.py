"""PPO and APPO, for data that an older policy collected.

For each action, mu is the probability that the collector recorded, p_old the learner's at the start
of the update, and p the live one. Both algorithms minimise

    -w min(r A, clip(r, 1 - e, 1 + e) A),    r = p / anchor

and differ only in `correction`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from headrace import config as sections
from headrace.algorithms import DATA, Batch, Metrics, State, returns
from headrace.algorithms.objectives import annealed, clipped_loss, ratio
from headrace.errors import InputError
from headrace.models import normaliser
from headrace.models.actor import Actor, Weights
from headrace.models.features import Encoder, Features
from headrace.models.networks import Network
from headrace.spaces import Spaces


class Correction(NamedTuple):
    """How an algorithm makes up for the gap between mu and p_old."""

    trace_weight: jax.Array | float
    loss_weight: jax.Array
    log_anchor: jax.Array


class Rows(NamedTuple):
    """What the gradient steps need, with one row for each step of the batch."""

    features: Features
    privileged: Features
    sample: jax.Array
    log_old: jax.Array
    log_anchor: jax.Array
    advantage: jax.Array  # standardised, then weighted
    target: jax.Array  # standardised


def _mean(values: jax.Array) -> jax.Array:
    """Over the rows of all devices."""
    mean: jax.Array = jax.lax.pmean(values.mean(), DATA)
    return mean


def _variance(values: jax.Array) -> jax.Array:
    return _mean(jnp.square(values - _mean(values)))


class PPO:
    """The decoupled loss of Hilton et al. (2021) on GAE. On fresh data it is plain PPO.

    The critic predicts standardised returns, so the scale of the rewards does not matter.
    """

    Settings = sections.PPO

    def __init__(self, config: sections.Config, spaces: Spaces) -> None:
        assert isinstance(config.algorithm, sections.PPO)
        self.settings, self._keys = config.algorithm, list(spaces.observation)
        self.actor = Actor(config.network, spaces)
        self._privileged = Encoder(spaces, config.network.normalise, privileged=True)
        seen = jax.eval_shape(Features.joined, self.actor.example, self._privileged.example(spaces))
        self._critic = Network(config.network, seen, 1, gain=1.0)
        steps = optax.clip_by_global_norm(self.settings.max_grad_norm), optax.scale_by_adam(eps=1e-5)
        self._optimiser = optax.flatten(optax.chain(*steps))

    def correction(self, log_mu: jax.Array, log_old: jax.Array) -> Correction:
        """w = min(p_old / mu, max_weight), and the anchor is p_old."""
        return Correction(1.0, jnp.minimum(ratio(log_old, log_mu), self.settings.max_weight), log_old)

    def init(self, key: jax.Array) -> State:
        actor_key, critic_key, shuffle_key = jax.random.split(key, 3)
        actor, critic = self.actor.init(actor_key), self._critic.init(critic_key)
        return {
            "actor": actor,
            "critic": {"params": critic, "normaliser": normaliser.init(()), "privileged": self._privileged.init()},
            "optimiser": {
                "adam": self._optimiser.init((actor["params"], critic)),
                "key": jax.random.key_data(shuffle_key),
                "updates": jnp.zeros((), jnp.int32),
                "kl_factor": jnp.ones(()),
            },
        }

    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        settings, optimiser = self.settings, state["optimiser"]
        minibatches = self._minibatches(optimiser, batch["reward"].size)
        rows, actor_moments, critic_moments, metrics = self._prepare(state, batch)
        rate = self._learning_rate(optimiser)

        def descend(carry: tuple[Weights, ...], chosen: jax.Array) -> tuple[tuple[Weights, ...], Metrics]:
            params, adam = carry[:2], carry[2]
            gradients, metrics = jax.grad(self._loss, has_aux=True)(params, jax.tree.map(lambda x: x[chosen], rows))
            direction, adam = self._optimiser.update(jax.lax.pmean(gradients, DATA), adam)
            return (*jax.tree.map(lambda p, d: p - rate * d, params, direction), adam), metrics

        start: tuple[Weights, ...] = state["actor"]["params"], state["critic"]["params"], optimiser["adam"]
        (actor, critic, adam), steps = jax.lax.scan(descend, start, minibatches)
        metrics |= {name: _mean(values[-settings.minibatches :]) for name, values in steps.items()}

        factor = optimiser["kl_factor"]
        if target := settings.target_kl:
            change = jnp.where(metrics["kl"] > 2 * target, 1 / 1.5, jnp.where(metrics["kl"] < target / 2, 1.5, 1.0))
            factor = (factor * change).clip(0.01, 10.0)
        state = {
            "actor": {"params": actor, "normaliser": actor_moments},
            "critic": {"params": critic, **critic_moments},
            "optimiser": optimiser | {"adam": adam, "updates": optimiser["updates"] + 1, "kl_factor": factor},
        }
        return state, metrics | {"learning_rate": rate}

    def _prepare(self, state: State, batch: Batch) -> tuple[Rows, Weights, Weights, Metrics]:
        """The batch as rows, and the actor's and the critic's normalisers once they have taken it in."""
        settings, actor, critic = self.settings, self.actor, state["critic"]
        shape = batch["reward"].shape
        flat = {name: array.reshape(-1, *array.shape[2:]) for name, array in batch.items()}
        observation = {key: flat[key] for key in self._keys}
        moments = actor.encoder.update(state["actor"]["normaliser"], observation, DATA)
        privileged_moments = self._privileged.update(critic["privileged"], observation, DATA)
        features, privileged = actor.encoder(moments, observation), self._privileged(privileged_moments, observation)
        after = {key: flat["next_" + key] for key in self._keys}
        following = actor.encoder(moments, after).joined(self._privileged(privileged_moments, after))

        def value(features: Features) -> jax.Array:
            return normaliser.restore(critic["normaliser"], self._critic(critic["params"], features)[:, 0])

        def assess(chunk: tuple[Features, Features, Features, jax.Array]) -> tuple[jax.Array, ...]:
            features, privileged, following, sample = chunk
            log_old = actor.actions.log_prob(*actor.distribution(state["actor"]["params"], features), sample)
            return value(features.joined(privileged)), value(following), log_old

        # A minibatch at a time, so that this never takes more memory than a gradient step.
        inputs = features, privileged, following, flat["sample"]
        chunks = jax.tree.map(
            lambda x: x.reshape(settings.minibatches, len(x) // settings.minibatches, *x.shape[1:]), inputs
        )
        values, next_values, log_old = (array.reshape(shape) for array in jax.lax.map(assess, chunks))

        correction = self.correction(batch["log_prob"], log_old)
        advantage = returns.advantages(
            batch["reward"], values, next_values, batch["terminated"], batch["ended"],
            settings.gamma, settings.gae_lambda, correction.trace_weight,
        )  # fmt: skip
        target = (advantage + values).ravel()
        value_moments = normaliser.update(critic["normaliser"], target, DATA)
        standard = (advantage - _mean(advantage)) / (jnp.sqrt(_variance(advantage)) + 1e-8)
        rows = Rows(
            features=features,
            privileged=privileged,
            sample=flat["sample"],
            log_old=log_old.ravel(),
            log_anchor=correction.log_anchor.ravel(),
            advantage=(correction.loss_weight * standard).ravel(),
            target=normaliser.standardise(value_moments, target),
        )
        weight = ratio(log_old, batch["log_prob"])
        metrics = {
            "log_prob_gap": _mean(jnp.abs(log_old - batch["log_prob"])),
            "effective_sample_share": jnp.square(_mean(weight)) / _mean(jnp.square(weight)),
            "explained_variance": 1 - _variance(advantage) / (_variance(target) + 1e-8),
        }
        return rows, moments, {"normaliser": value_moments, "privileged": privileged_moments}, metrics

    def _loss(self, params: tuple[Weights, ...], rows: Rows) -> tuple[jax.Array, Metrics]:
        settings, actions = self.settings, self.actor.actions
        distribution = self.actor.distribution(params[0], rows.features)
        log_prob = actions.log_prob(*distribution, rows.sample)
        anchored, moved = ratio(log_prob, rows.log_anchor), ratio(log_prob, rows.log_old)
        values = self._critic(params[1], rows.features.joined(rows.privileged))[:, 0]
        metrics = {
            "policy_loss": clipped_loss(anchored, rows.advantage, settings.clip, settings.clip).mean(),
            "value_loss": jnp.square(values - rows.target).mean(),
            "entropy": actions.entropy(*distribution).mean(),
            "kl": (moved - 1 - (log_prob - rows.log_old)).mean(),
            "clipped_share": (jnp.abs(anchored - 1) > settings.clip).mean(),
        }
        loss = metrics["policy_loss"] + settings.value_weight * metrics["value_loss"]
        return loss - settings.entropy_weight * metrics["entropy"], metrics

    def _minibatches(self, optimiser: State, rows: int) -> jax.Array:
        """The row numbers of each gradient step: [epochs * minibatches, rows / minibatches].

        Each epoch deals every run of neighbouring rows out among the minibatches, from a random start.
        That parts the steps that are most alike, and needs no sort, which on a CPU is a third of an update.
        """
        epochs, count = self.settings.epochs, self.settings.minibatches
        if rows % count:
            raise InputError(f"algorithm.minibatches ({count}) must divide each device's {rows} steps")
        key = jax.random.fold_in(jax.random.wrap_key_data(optimiser["key"]), optimiser["updates"])
        starts = (jax.random.uniform(key, (epochs, 1, rows // count)) * count).astype(jnp.int32)
        return (jnp.arange(0, rows, count) + (starts + jnp.arange(count)[:, None]) % count).reshape(epochs * count, -1)

    def _learning_rate(self, optimiser: State) -> jax.Array:
        settings = self.settings
        rate: jax.Array = settings.learning_rate * optimiser["kl_factor"]
        if settings.anneal_steps:
            rate *= annealed(optimiser["updates"] * (settings.batch_steps / settings.anneal_steps))
        return rate


class APPO(PPO):
    """V-trace targets and advantages, after Luo et al. (2020), which suit older data than GAE does."""

    def correction(self, log_mu: jax.Array, log_old: jax.Array) -> Correction:
        """The trace is weighted by min(1, p_old / mu), w = 1, and the anchor is max(mu, p_old)."""
        return Correction(jnp.minimum(ratio(log_old, log_mu), 1.0), jnp.ones_like(log_mu), jnp.maximum(log_mu, log_old))
