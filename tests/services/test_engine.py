import asyncio

import jax
import numpy as np
import pytest
from gymnasium import spaces as gym

from headrace import algorithms, codec, configure, trees
from headrace.services.collector.engine import Engine
from headrace.spaces import Spaces

SPACES = Spaces(gym.Box(-5, 5, (11,)), gym.Box(-1, 1, (3,)))


def answers(config, widths, versions):
    """What the engine tells streams that ask at once, and what each would get from the actor alone."""
    engine, actor = Engine(config, SPACES), algorithms.build(config, SPACES).actor
    weights = [actor.init(jax.random.key(seed)) for seed in range(2)]
    policies = [engine.load(version, codec.dumps(trees.flatten(tree))) for version, tree in enumerate(weights)]
    cuts = np.cumsum(widths)[:-1]
    rows = np.random.default_rng(0).uniform(0.01, 0.99, (sum(widths), 14)).astype(np.float32)
    asked = [({"obs": part[:, :11]}, part[:, 11:]) for part in np.split(rows, cuts)]

    async def ask():
        return await asyncio.gather(*(engine.act(policies[v], *one) for v, one in zip(versions, asked, strict=True)))

    return asyncio.run(ask()), [jax.jit(actor.act)(weights[v], *one) for v, one in zip(versions, asked, strict=True)]


@pytest.mark.parametrize(("widths", "versions"), [([32], [1]), ([1, 2], [0, 0]), ([30, 7, 1, 40], [0, 1, 0, 0])])
def test_each_stream_gets_its_own_rows_from_its_own_version(widths, versions):
    decisions, expected = answers(configure.build({"env.count": 0}), widths, versions)
    assert [decision.version for decision in decisions] == versions
    for decision, (samples, log_probs) in zip(decisions, expected, strict=True):
        np.testing.assert_allclose(decision.sample, samples, atol=1e-4)
        np.testing.assert_allclose(decision.log_prob, log_probs, atol=1e-4)
        np.testing.assert_array_equal(decision.action["action"], decision.sample.clip(-1, 1))


def test_in_lockstep_a_row_is_the_same_bit_for_bit_wherever_it_stands_in_a_call():
    config = configure.build({"env.id": "x", "env.count": 128, "algorithm.max_staleness": 0})
    (together,), _ = answers(config, [100], [0])
    engine = Engine(config, SPACES)
    policy = engine.load(0, codec.dumps(trees.flatten(algorithms.build(config, SPACES).actor.init(jax.random.key(0)))))
    rows = np.random.default_rng(0).uniform(0.01, 0.99, (100, 14)).astype(np.float32)
    for row in range(100):
        alone = asyncio.run(engine.act(policy, {"obs": rows[[row], :11]}, rows[[row], 11:]))
        assert (alone.sample.tolist(), alone.log_prob[0]) == (together.sample[[row]].tolist(), together.log_prob[row])
