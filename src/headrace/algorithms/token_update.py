"""An agent algorithm's update as pure pieces: lay a batch out in rows, add up their gradients, take a step."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from headrace import algorithms
from headrace.agent_config import AgentConfig
from headrace.algorithms import Metrics, State, packing
from headrace.algorithms.grpo import Terms
from headrace.algorithms.objectives import annealed, ratio
from headrace.codec import Array
from headrace.group import GIVEN, Group
from headrace.llm import packed
from headrace.llm.model import LanguageModel, Weights

_REMAT_BYTES = 2e9


class GroupAlgorithm(Protocol):
    """Made as `cls(config)`. `cls.Settings` is the class of `config.algorithm`. `GRPO` documents the methods."""

    def advantages(self, group: Group) -> Array: ...

    def shares(self, groups: Sequence[Group]) -> list[Array]: ...

    def loss(self, terms: Terms) -> tuple[jax.Array, Metrics]: ...


class Rows(NamedTuple):
    """Entry t of a row is about the token that follows `token[t]`."""

    whole: Array  # int32 [R, 3, T]: token, position, the next token
    real: Array  # float32 [R, 3, T]: log mu, advantage, share

    @classmethod
    def empty(cls, count: int, length: int) -> "Rows":
        """Position 0 makes each token of padding a sequence of its own."""
        return cls(np.zeros((count, 3, length), np.int32), np.zeros((count, 3, length), np.float32))


class TokenUpdate:
    def __init__(self, config: AgentConfig, model: LanguageModel, devices: int) -> None:
        self._config, self._settings, self._model, self._devices = config, config.algorithm, model, devices
        self._algorithm: GroupAlgorithm = algorithms.load(config.algorithm.name)(config)
        self.kernel = packed.choose_kernel(model)
        self.buckets = packing.buckets(config.row_tokens, 8 if self.kernel is packed.plain else packed.FUSED_BLOCK)
        self._optimiser = optax.chain(optax.clip_by_global_norm(self._settings.max_grad_norm), optax.scale_by_adam())

    def lay_out(self, groups: Sequence[Group]) -> tuple[list[Rows], int]:
        """The rows of one optimiser step, a round at a time, and how many tokens they hold."""
        skip = self._settings.equal_rewards != "train" and not self._settings.kl_weight
        pieces = []
        for group, shares in zip(groups, self._algorithm.shares(groups), strict=True):
            advantages, stops = self._algorithm.advantages(group), np.cumsum(group.length)
            for start, stop, member in zip(stops - group.length, stops, group.member, strict=True):
                if advantages[member] or not skip:  # or its gradient is 0
                    pieces.append((group, start, stop, advantages[member], shares[member]))
        lengths = [int(stop - start - 1) for _, start, stop, _, _ in pieces]
        laid = []
        for round in packing.pack(lengths, self.buckets, self._devices, jax.default_backend() == "cpu"):
            laid.append(rows := Rows.empty(self._devices, round.length))
            for whole, real, chosen in zip(*rows, round.rows, strict=False):
                end = 0
                for index in chosen:
                    group, start, stop, advantage, share = pieces[index]
                    here, following = slice(end, end := end + lengths[index]), slice(start + 1, stop)
                    whole[:, here] = group.token[start : stop - 1], np.arange(lengths[index]), group.token[following]
                    real[0, here], real[1, here] = group.log_prob[following], advantage
                    real[2, here] = share * (group.version[following] != GIVEN)
        return laid, sum(lengths)

    def init(self, trained: Weights) -> State:
        return {"actor": trained, "optimiser": {"adam": self._optimiser.init(trained), "steps": jnp.int32(0)}}

    def log_probs(self, weights: Weights, rows: Rows, adapted: bool = True) -> jax.Array:
        """[R T], and 0 for the tokens that were not sampled."""
        decoder, (token, position, following) = self._model.decoder(weights, adapted), jnp.unstack(rows.whole, axis=1)
        hidden = packed.hidden_states(decoder, token, position, self.kernel, self._remat(token.size))
        sampled = jnp.ravel(rows.real[:, 2] > 0)
        return packed.log_probs(decoder, hidden, following.ravel(), sampled, self._config.sampler.temperature)

    def gradient(
        self, trained: Weights, frozen: Weights, rows: Rows, log_old: jax.Array | None
    ) -> tuple[Weights, Metrics]:
        """Of these rows' part of the loss, with sums to log. `frozen` is the base. Without `log_old`, p_old is p."""
        log_mu, advantage, share = (column.ravel() for column in jnp.unstack(rows.real, axis=1))
        sequence = jnp.cumsum(jnp.ravel(rows.whole[:, 1] == 0))
        log_reference = self.log_probs(frozen, rows, adapted=False) if self._settings.kl_weight else log_mu

        def loss(trained: Weights) -> tuple[jax.Array, Metrics]:
            log_p = self.log_probs(frozen | trained, rows)
            old = jax.lax.stop_gradient(log_p) if log_old is None else log_old
            value, metrics = self._algorithm.loss(Terms(log_p, old, log_mu, log_reference, advantage, share, sequence))
            drift = ratio(old, log_mu)
            metrics |= {"log_prob_gap": jnp.abs(old - log_mu), "entropy": -log_mu}
            metrics |= {"drift": drift, "drift_squared": drift**2, "count": jnp.ones_like(drift)}
            return value, {
                name: jnp.sum(values, where=share > 0, dtype=jnp.float32) for name, values in metrics.items()
            }

        gradients: tuple[Weights, Metrics] = jax.grad(loss, has_aux=True)(trained)
        return gradients

    def step(self, state: State, gradient: Weights, sums: Metrics) -> tuple[State, Metrics]:
        """One optimiser step, given the sum of `gradient` over its rows."""
        settings, optimiser = self._settings, state["optimiser"]
        rate = jnp.float32(settings.learning_rate or (1e-4 if self._model.settings.lora_rank else 2e-6))
        if settings.anneal_updates:
            rate *= annealed(optimiser["steps"] / (settings.anneal_updates * settings.epochs * settings.minibatches))
        direction, adam = self._optimiser.update(gradient, optimiser["adam"])
        actor = jax.tree.map(lambda weight, change: weight - rate * change, state["actor"], direction)
        metrics = {name: total / sums["count"] for name, total in sums.items() if name != "count"}
        metrics["effective_sample_share"] = metrics.pop("drift") ** 2 / metrics.pop("drift_squared")
        metrics |= {"gradient_norm": optax.tree.norm(gradient), "learning_rate": rate}
        return {"actor": actor, "optimiser": {"adam": adam, "steps": optimiser["steps"] + 1}}, metrics

    def _remat(self, tokens: int) -> bool:
        if (chosen := self._model.settings.remat) is not None:
            return chosen
        a = self._model.architecture
        scores = 2 * a.heads * min(tokens, 512) if self.kernel is packed.plain else 0
        kept = 12 * a.width + 5 * a.mlp_width + scores  # roughly, for one token in one layer
        return 4 * kept * tokens * len(a.layers) > _REMAT_BYTES
