"""GRPO and its relatives, as settings of one loss.

For each sampled token, mu is the probability that the sampler recorded, p_old the learner's at the start of
the update, p the live one, and A its episode's advantage. The loss is the sum over tokens of

    share (-w min(r A, clip(r) A) + kl_weight k3),    r = p / p_old,    w = min(p_old / mu, max_weight)

Each `share` is fixed by the whole batch, so it makes no difference how the tokens are packed or accumulated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from headrace import agent_config
from headrace.agent_config import AgentConfig
from headrace.algorithms import Metrics
from headrace.algorithms.objectives import clipped_loss, ratio
from headrace.codec import Array
from headrace.group import Group


class Terms(NamedTuple):
    """What the loss knows of N packed tokens."""

    log_p: jax.Array
    log_old: jax.Array
    log_mu: jax.Array
    log_reference: jax.Array  # only if there is a KL term
    advantage: jax.Array
    share: jax.Array  # 0 for prompts, observations and padding
    sequence: jax.Array  # a number up to N, the same for the tokens of one sequence


class GRPO:
    Settings: type[agent_config.GroupAlgorithm] = agent_config.GRPO

    def __init__(self, config: AgentConfig) -> None:
        assert isinstance(config.algorithm, agent_config.GRPO)
        self.settings, self._turn_tokens = config.algorithm, config.sampler.turn_tokens

    def advantages(self, group: Group) -> Array:
        """One for each episode: R - mean, over (std + 1e-6) if standardised; or R - the mean of the others."""
        reward, settings = group.reward, self.settings
        if margin := settings.overlong_share * self._turn_tokens:
            reward = reward - np.clip(1 - (self._turn_tokens - group.longest) / margin, 0, 1)
        centred: Array = (reward - reward.mean()) * (np.ptp(reward) > 0)  # exactly 0, whatever the rounding
        if settings.advantage == "standardised":
            return centred / (float(reward.std(ddof=1)) + 1e-6)
        return centred * len(reward) / (len(reward) - 1) if settings.advantage == "leave_one_out" else centred

    def shares(self, groups: Sequence[Group]) -> list[Array]:
        """For each episode of the groups in one optimiser step, how much each of its sampled tokens counts."""
        sampled = [group.sampled for group in groups]
        episodes, tokens = sum(map(len, sampled)), sum(map(np.sum, sampled))
        if self.settings.average == "episode":
            return [1 / (episodes * counts) for counts in sampled]
        total = tokens if self.settings.average == "token" else episodes * self._turn_tokens
        return [np.full(len(counts), 1 / total) for counts in sampled]

    def loss(self, terms: Terms) -> tuple[jax.Array, Metrics]:
        """The loss of these tokens, and values for each token, which are logged as means over the sampled ones."""
        settings, (log_p, log_old, log_mu, log_reference, advantage, share, sequence) = self.settings, terms
        log_live = jax.lax.stop_gradient(log_p)
        if settings.ratio == "sequence":
            # Each token's ratio has the value of the sequence's, and its own gradient (Zheng et al., 2025).
            moved, counts = (
                jax.ops.segment_sum(x, sequence, len(share) + 1) for x in (log_live - log_old, 1.0 * (share > 0))
            )
            live = ratio(log_p, log_live - (moved / jnp.maximum(counts, 1))[sequence])
        else:
            live = ratio(log_p, log_old)

        drift, most = ratio(log_old, log_mu), settings.max_weight
        weight = {
            "truncated": jnp.minimum(drift, most),
            "masked": jnp.where((drift >= 1 / most) & (drift <= most), drift, 0),
            "off": jnp.ones_like(drift),
        }[settings.importance]
        if settings.importance != "off" and settings.epochs * settings.minibatches == 1:
            # r is 1, so the clip never acts. This takes its place.
            weight *= (jnp.exp(log_live) - jnp.exp(log_mu)) * jnp.sign(advantage) <= settings.max_shift

        clipped = clipped_loss(live, advantage, settings.clip_low, settings.clip_high)
        loss = weight * clipped
        metrics = {"clipped_share": clipped > -live * advantage, "masked_share": weight == 0}
        if settings.kl_weight:
            inverse = ratio(log_reference, log_p)
            metrics["kl"] = inverse - 1 - jnp.log(inverse)
            loss += settings.kl_weight * metrics["kl"]
        return (share * loss).sum(), metrics
