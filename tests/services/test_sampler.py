import asyncio

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_models import config_of, logits_of, nudged, with_running

from headrace.algorithms.token_update import TokenUpdate
from headrace.compilation import Compilations
from headrace.errors import InputError
from headrace.group import Group, Member, Tokens
from headrace.services.collector.kv_cache import Cells, Context
from headrace.services.collector.sampler import Party, Sampler

CELL_GB = 2 * 2 * 2 * 16 * 4 / 1e9
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
CONFIG = config_of(
    "slow-tools",
    sampler__batch=4,
    sampler__temperature=0.8,
    sampler__context_tokens=144,
    sampler__cache_gb=301.5 * CELL_GB,
    **{f"model__overrides__{key}": value for key, value in SLIDING.items()},
)
COMPILATIONS = Compilations()


@pytest.fixture(scope="module")
def compiled():
    return Sampler(CONFIG)


@pytest.fixture
def sampler(compiled):
    compiled.newest.set(compiled.policy(0, nudged(compiled.model.first_trained(0), scale=0.1)))
    compiled.counts.clear()
    return compiled


async def episode(sampler, party, member, turns=3, prompt=21, most=12):
    random, sequence, context = np.random.default_rng(party.number), Tokens(), Context()
    for turn in range(turns):
        sequence.add(random.integers(3, 32, 5 if turn else prompt).tolist())
        async for drawn in sampler.generate(party, context, sequence.token.copy(), most, [party.number, member, turn]):
            sequence.add(*drawn)
    sampler.forget(context)
    return sequence


def play(sampler, *episodes):
    async def all_at_once():
        return await asyncio.gather(*episodes)

    return with_running(sampler, all_at_once())


def test_the_learner_agrees_with_every_log_probability_though_the_cache_overflows_and_nothing_compiles(sampler):
    parties = [Party(number) for number in range(5)]
    COMPILATIONS.warm, COMPILATIONS.count = True, 0
    sequences = play(sampler, *(episode(sampler, p, m, 1 + m, 1 + 17 * p.number) for p in parties for m in range(4)))
    assert COMPILATIONS.count == 0
    assert sum(len(sequence.token) for sequence in sequences) > 3 * 300

    update = TokenUpdate(CONFIG, sampler.model, 1)
    rounds, _ = update.lay_out([Group.of([Member([sequence], 0, 1, 1) for sequence in sequences])])
    for rows in rounds:
        log_probs = jax.jit(update.log_probs)(sampler.newest.value.weights, rows)
        np.testing.assert_allclose(log_probs, rows.real[0, 0], atol=1e-4)


def test_a_reply_depends_on_its_key_and_not_on_its_company(sampler):
    party = Party(7)
    crowd = play(sampler, *(episode(sampler, party, member) for member in range(6)))
    (alone,) = play(sampler, episode(sampler, Party(7), 4))
    assert alone.token == crowd[4].token
    assert len({tuple(sequence.token) for sequence in crowd}) == 6


def test_a_prompt_is_computed_once_for_its_group_and_no_turn_is_computed_again(sampler):
    party = Party(1)
    play(sampler, *(episode(sampler, party, member, prompt=50, most=4) for member in range(4)))
    assert sampler.counts["prefilled"] == 49 + 4 * 2 * 5


def test_newer_weights_do_not_reuse_an_older_prompt(sampler):
    party, weights = Party(2), nudged(sampler.model.first_trained(0), seed=9)
    play(sampler, episode(sampler, party, 0, turns=1))
    sampler.newest.set(sampler.policy(1, weights))
    (later,) = play(sampler, episode(sampler, party, 1, turns=1))
    expected = jax.nn.log_softmax(logits_of(sampler.model, weights, later.token[:21])[-1] / 0.8)[later.token[21]]
    assert (later.version[21], later.log_prob[21]) == (1, pytest.approx(float(expected), abs=1e-4))


def test_new_weights_come_in_within_a_reply(sampler, monkeypatch):
    decode, policy = sampler._programs.decode, sampler.newest.value

    def decode_and_publish(*arguments):
        sampler.newest.value = policy._replace(version=sampler.newest.value.version + 1)
        return decode(*arguments)

    monkeypatch.setattr(sampler._programs, "decode", decode_and_publish)
    sequences = play(sampler, *(episode(sampler, Party(n), 0, turns=1, prompt=1, most=100) for n in range(6)))
    versions = max((sequence.version[1:] for sequence in sequences), key=len)
    assert len(set(versions)) > 1
    assert versions == sorted(versions)


def test_evaluation_takes_the_likeliest_tokens_of_its_own_weights(sampler):
    weights = nudged(sampler.model.first_trained(0), seed=5)
    fixed = Party(3, sampler.policy(8, weights))
    _, greedy = play(sampler, episode(sampler, Party(3), 0), episode(sampler, fixed, 0, turns=1))
    assert greedy.token[21:] == logits_of(sampler.model, weights, greedy.token)[20:-1].argmax(1).tolist()
    assert greedy.version[-1] == 8


def test_a_cache_too_small_for_one_episode_is_refused():
    with pytest.raises(InputError, match=r"sampler\.cache_gb must be at least"):
        Sampler(config_of("slow-tools", sampler__cache_gb=1e-6))


@given(
    st.lists(
        st.tuples(
            st.sampled_from("rrsid"), st.integers(0, 3), st.integers(0, 3), st.lists(st.integers(0, 1), max_size=8)
        )
    )
)
def test_no_cell_is_lost_or_holds_two_things(moves):
    cells, contexts, busy, written = Cells(14), [Context() for _ in range(4)], set(), {}
    for move, index, other, tokens in moves:
        context = contexts[index]
        if move == "r" and cells.reserve(context, tokens, len(tokens) + other):
            fresh = enumerate(context.cells[len(context.tokens) :], len(context.tokens))
            written |= {cell: tokens[: place + 1] for place, cell in fresh}
            context.tokens = tokens.copy()
            busy.add(context)
            continue
        if move == "s" and index != other:
            cells.share(contexts[other], context, tokens)
        elif move == "i":
            cells.rest(context)
        elif move == "d":
            cells.drop(context)
        elif move == "r":
            assert busy - {context}, "only replies in progress may keep another waiting"
        if move != "s" or index != other:
            busy.discard(context)
        assert cells.free == 14 - len({cell for each in contexts for cell in each.cells})
        for each in contexts:
            assert all(written[each.cells[n]] == each.tokens[: n + 1] for n in range(len(each.tokens)))
