import math
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import ENVIRONMENT, ROOT
from hypothesis import given
from hypothesis import strategies as st
from toy_models import config_of, nudged

from headrace import trees
from headrace.algorithms.grpo import GRPO, Terms
from headrace.algorithms.token_update import TokenUpdate
from headrace.group import GIVEN, Group, Member, Tokens
from headrace.llm import packed
from headrace.llm.model import LanguageModel
from headrace.services.learner.token_device import TokenDevice

close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)


def algorithm(name="grpo", **settings):
    return GRPO(
        config_of(name, env__count=0, sampler__turn_tokens=10, **{f"algorithm__{k}": v for k, v in settings.items()})
    )


def group_of(rewards, sampled=None, seed=0):
    """Each episode has two turns, and the first is also rewritten into a sequence of its own."""
    random, members = np.random.default_rng(seed), []
    for index, reward in enumerate(rewards):
        sequences = [Tokens()] * 2 if index else [Tokens(), Tokens()]
        total = sampled[index] if sampled else random.integers(2, 20)
        for sequence, count in zip(sequences, (1, total - 1), strict=True):
            sequence.add(random.integers(0, 32, random.integers(1, 9)).tolist())
            sequence.add(random.integers(0, 32, count).tolist(), random.normal(-3.4, 0.5, count).tolist(), 5)
        members.append(Member(sequences[: 1 if index else 2], reward, 2, total))
    return Group.of(members)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", np.array([-1, -1, 2]) / math.sqrt(3)),
        ("dr-grpo", [-1, -1, 2]),
        ("rloo", [1 - 2.5, 1 - 2.5, 4 - 1]),
        # The replies of 9 and 10 tokens lose 0.5 and 1, which leaves 1, 0.5 and 3.
        ("dapo", np.array([-0.5, -1, 1.5]) / math.sqrt(1.75)),
    ],
)
def test_advantages(name, expected):
    close(algorithm(name).advantages(group_of([1, 1, 4], [8, 9, 10])), expected)
    assert not algorithm(name).advantages(group_of([0.1] * 3, [2] * 3)).any()


@pytest.mark.parametrize(
    ("average", "expected"),
    [("token", [1 / 20] * 4), ("constant", [1 / 40] * 4), ("episode", [1 / 8, 1 / 16, 1 / 24, 1 / 32])],
)
def test_shares(average, expected):
    close(
        np.concatenate(algorithm(average=average).shares([group_of([0, 1], [2, 4]), group_of([0, 1], [6, 8])])),
        expected,
    )


def slopes(grpo, p, old, mu, advantage, reference=None, sequence=None):
    """d loss / d log p, for tokens that each have a share of 1."""
    log_p, *logs = (jnp.log(jnp.array(values)) for values in (p, old, mu, reference or p))
    rest = jnp.array(advantage), jnp.ones(len(p)), jnp.array(sequence or range(len(p)))
    return jax.grad(lambda log_p: grpo.loss(Terms(log_p, *logs, *rest))[0])(log_p)


@pytest.mark.parametrize(
    ("importance", "weights"), [("truncated", [0.25, 1.5, 2]), ("masked", [0, 1.5, 0]), ("off", [1, 1, 1])]
)
def test_importance_weights(importance, weights):
    p = [0.01, 0.06, 0.2]
    close(slopes(algorithm(importance=importance), p, p, [0.04] * 3, [3.0] * 3), -3 * np.array(weights))


def test_with_one_step_a_token_that_has_moved_far_in_its_direction_is_masked():
    p, mu = [0.9, 0.9, 0.3, 0.3, 0.7], [0.6] * 5
    close(slopes(algorithm(), p, p, mu, [1.0, -1, 1, -1, 1]), [0, 1.5, -0.5, 0, -7 / 6])


def test_with_several_steps_the_clip_is_asymmetric():
    old = [0.1] * 4
    close(
        slopes(algorithm(minibatches=2), [0.125, 0.13, 0.075, 0.075], old, old, [1.0, 1, -1, 1]), [-1.25, 0, 0, -0.75]
    )


def test_gspo_has_one_ratio_for_a_sequence():
    gspo, old = algorithm("gspo", clip_high=0.3), [0.1] * 4
    close(slopes(gspo, [0.36, 0.04, 0.1, 0.2], old, old, [1.0] * 4, sequence=[1, 1, 2, 2]), [-1.2, -1.2, 0, 0])


def test_the_kl_term_pulls_towards_the_reference():
    p = [0.2, 0.2]
    close(slopes(algorithm(kl_weight=0.5), p, p, p, [0.0, 0], reference=[0.4, 0.1]), [0.5 * (1 - 2), 0.5 * (1 - 0.5)])


@given(st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=6), st.integers(0, 99))
def test_a_block_holds_its_group(rewards, seed):
    group = group_of(rewards, seed=seed)
    jax.tree.map(np.testing.assert_array_equal, Group.read(group.block()), group)
    assert (group.oldest_version, group.sampled.tolist()) == (5, group.longest.tolist())


GROUPS = [group_of([0, 1, 3], seed=1), group_of([2, 2], seed=2), group_of([1, 0, 0, 5], seed=3)]
BLOCKS = [(group.block(), 0, 1) for group in GROUPS]


def tiny(**keys):
    return config_of("slow-tools", **{"sampler__context_tokens": 48, "algorithm__groups": 3} | keys)


@pytest.mark.parametrize(("row_tokens", "equal_rewards"), [(48, "train"), (96, "skip"), (512, "skip")])
def test_packing_accumulation_and_skipping_leave_the_gradient_as_the_formula_has_it(row_tokens, equal_rewards):
    config = tiny(algorithm__row_tokens=row_tokens, algorithm__equal_rewards=equal_rewards, sampler__temperature=0.8)
    model = LanguageModel(config.model)
    weights, update = nudged(model.first_trained(0)), TokenUpdate(config, model, 1)

    @jax.jit
    @jax.grad
    def alone(weights, tokens, log_mu, advantage):
        decoder = model.decoder(weights)
        logits = decoder.logits(packed.hidden_states(decoder, tokens[None, :-1], np.arange(47)[None]))
        log_p = jax.nn.log_softmax(logits / 0.8)[np.arange(47), tokens[1:]]
        return -(jax.lax.stop_gradient(jnp.minimum(jnp.exp(log_p - log_mu[1:]), 2)) * advantage[1:] * log_p).sum()

    parts, total = [], sum((group.version != GIVEN).sum() for group in GROUPS)
    for group in GROUPS:
        advantages = (group.reward - group.reward.mean()) / (group.reward.std(ddof=1) + 1e-6)
        columns = (
            group.token,
            group.log_prob,
            (group.version != GIVEN) * np.repeat(advantages[group.member], group.length) / total,
        )
        for sequence in zip(*(np.split(column, np.cumsum(group.length)[:-1]) for column in columns), strict=True):
            parts.append(alone(weights, *(np.pad(column, (0, 48 - len(column))) for column in sequence)))

    rounds, gradient = update.lay_out(GROUPS)[0], jax.jit(update.gradient)
    assert (len(rounds) > 1) or row_tokens == 512
    summed = [
        jax.tree.map(lambda *leaves: sum(leaves), *trees)
        for trees in (parts, [gradient(weights, {}, rows, None)[0] for rows in rounds])
    ]
    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-6), *summed)


def updated():
    """With LoRA, a KL term, and several optimiser steps."""
    keys = {"model__id": "headrace:calculator", "model__random_weights": False, "model__lora_rank": 2}
    device = TokenDevice(tiny(**keys, algorithm__kl_weight=0.1, algorithm__minibatches=2, algorithm__epochs=2))
    device.compile(state := device.initial_state({}, "none"))
    return device, state, device.update(state, device.pack(BLOCKS).batch)


@pytest.mark.slow
def test_an_update_trains_only_adapters_and_is_the_same_on_three_devices(tmp_path):
    device, before, outcome = updated()
    assert all("lora" in name for name in outcome.state["actor"])
    assert (outcome.state["optimiser"]["steps"], outcome.metrics["kl"] > 0) == (4, True)

    broken = [(group._replace(log_prob=group.log_prob * np.nan).block(), 0, 1) for group in GROUPS]
    skipped = device.update(before, device.pack(broken).batch)
    assert skipped.metrics["skipped"]
    jax.tree.map(np.testing.assert_array_equal, skipped.state, before)

    script = "import sys, numpy, test_grpo as t; numpy.savez(sys.argv[1], **t.trees.flatten(t.updated()[2].state))"
    three = ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": "3"}
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "state"], env=three, cwd=ROOT / "tests" / "algorithms", check=True
    )
    for name, array in trees.flatten(outcome.state).items():
        np.testing.assert_allclose(np.load(tmp_path / "state.npz")[name], array, atol=1e-4, rtol=1e-2)
