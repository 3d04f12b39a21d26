import subprocess
import sys

import numpy as np
import pytest
import rlax
from gymnasium import spaces as gym
from harness import ENVIRONMENT

from headrace import algorithms, codec, configure, segment, trees
from headrace.algorithms.objectives import clipped_loss
from headrace.services.learner.control_device import ControlDevice
from headrace.spaces import Spaces

SPACES = Spaces(gym.Box(-5, 5, (3,)), gym.Discrete(2))
KEYS = {"env.count": 0, "algorithm.batch_steps": 256, "algorithm.segment_steps": 16, "network.hidden": [16]}


def learner(**settings):
    """A compiled algorithm, its first state, and a batch of zeros that a uniform policy collected."""
    config = configure.build(KEYS | {f"algorithm.{key}": value for key, value in settings.items()})
    device = ControlDevice(config, SPACES)
    device.compile(state := device.initial_state({}, "none"))
    batch = {key: np.zeros_like(array) for key, array in segment.empty_batch(config, SPACES).items()}
    batch["log_prob"][:] = np.log(0.5)
    return device, state, batch


def noisy(batch):
    random = np.random.default_rng(0)
    floats = {key: random.normal(size=batch[key].shape).astype(np.float32) for key in ("obs", "next_obs", "reward")}
    return batch | floats | {"sample": random.integers(2, size=batch["sample"].shape).astype(np.float32)}


def test_the_clipped_loss_agrees_with_rlax():
    ratios, advantages = np.random.default_rng(0).normal([[1], [0]], 0.3, (2, 100))
    expected = rlax.clipped_surrogate_pg_loss(ratios, advantages, 0.2)
    assert clipped_loss(ratios, advantages, 0.2, 0.2).mean() == pytest.approx(float(expected), abs=1e-6)


def test_the_corrections_on_a_worked_example():
    mu, old = np.log([0.1, 0.4, 0.2]), np.log([0.5, 0.2, 0.3])
    ppo, appo = (algorithms.build(configure.build(KEYS | {"algorithm.name": name}), SPACES) for name in ("ppo", "appo"))
    trace, weight, anchor = ppo.correction(mu, old)
    np.testing.assert_allclose([trace, *weight, *np.exp(anchor)], [1, 2, 0.5, 1.5, 0.5, 0.2, 0.3], rtol=1e-5)
    trace, weight, anchor = appo.correction(mu, old)
    np.testing.assert_allclose([*trace, *weight, *np.exp(anchor)], [1, 0.5, 1, 1, 1, 1, 0.5, 0.4, 0.3], rtol=1e-5)


@pytest.mark.parametrize(("terminated", "value"), [(False, 1 / (1 - 0.8)), (True, 1.0)])
def test_the_critic_learns_to_look_past_a_time_limit_but_not_past_a_termination(terminated, value):
    device, state, batch = learner(gamma=0.8, learning_rate=3e-3)
    batch["reward"][:], batch["ended"][:], batch["terminated"][:] = 1, True, terminated
    for _ in range(60):
        state = device.update(state, batch).state
    # Every observation standardises to zero, so only the biases matter.
    critic = trees.flatten(state["critic"])
    hidden = np.tanh(critic["params/hidden.0.bias"])
    standard = hidden @ critic["params/output.kernel"] + critic["params/output.bias"]
    learnt = standard * np.sqrt(critic["normaliser/variance"]) + critic["normaliser/mean"]
    assert learnt[0] == pytest.approx(value, rel=0.05)


def test_each_epoch_uses_every_row_once():
    ppo = algorithms.build(configure.build(KEYS | {"algorithm.epochs": 3, "algorithm.minibatches": 4}), SPACES)
    first, second = (ppo._minibatches({"key": np.uint32([1, 2]), "updates": n}, 256).reshape(3, 256) for n in range(2))
    assert (np.sort(first) == np.arange(256)).all()
    assert not np.array_equal(first[0], first[1])
    assert not np.array_equal(first, second)


def test_an_update_that_is_not_finite_is_skipped():
    device, state, batch = learner()
    batch["reward"][0, 0] = 3e38
    outcome = device.update(state, noisy(batch) | {"reward": batch["reward"]})
    assert outcome.metrics["skipped"]
    np.testing.assert_equal(trees.flatten(outcome.state), trees.flatten(state))


def test_the_learning_rate_anneals_and_follows_the_kl():
    def rates(**settings):
        device, state, batch = learner(learning_rate=1e-3, **settings)
        for _ in range(4):
            state, metrics, _ = device.update(state, noisy(batch))
            yield float(metrics["learning_rate"]) * 1000

    assert list(rates(anneal_steps=512)) == pytest.approx([1, 0.55, 0.1, 0.1], rel=1e-4)
    assert list(rates(target_kl=1e3)) == pytest.approx([1, 1.5, 2.25, 3.375])
    assert list(rates(target_kl=1e-12)) == pytest.approx([1, 1 / 1.5, 1 / 2.25, 1 / 3.375])


def updated():
    device, state, batch = learner(minibatches=1, epochs=3, learning_rate=1e-2)
    return device.description, trees.flatten(device.update(state, noisy(batch)).state)


def test_four_devices_make_the_same_update_as_one():
    environment = ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    four = subprocess.run([sys.executable, __file__], env=environment, stdout=subprocess.PIPE, check=True).stdout
    for name, array in updated()[1].items():
        np.testing.assert_allclose(codec.loads(four)[name], array, atol=1e-4, rtol=1e-3, err_msg=name)


if __name__ == "__main__":
    description, state = updated()
    assert description == "4 x cpu"
    sys.stdout.buffer.write(codec.dumps(state))
