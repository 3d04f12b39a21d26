import jax
import numpy as np
import pytest
import rlax

from headrace.algorithms.returns import advantages

GAMMA = 0.9


def trajectory(seed):
    random = np.random.default_rng(seed)
    rewards, values = random.normal(size=(4, 30)), random.normal(size=(4, 31))
    return rewards, values, random.random((4, 30)) < 0.15, np.exp(random.normal(size=(4, 30)))


@pytest.mark.parametrize("seed", range(3))
def test_gae_agrees_with_rlax(seed):
    rewards, values, over, _ = trajectory(seed)
    gae = jax.vmap(rlax.truncated_generalized_advantage_estimation, (0, 0, None, 0))
    ours = advantages(rewards, values[:, :-1], values[:, 1:], over, over, GAMMA, 0.8)
    np.testing.assert_allclose(ours, gae(rewards, GAMMA * ~over, 0.8, values), atol=1e-5)


@pytest.mark.parametrize("decay", [1.0, 0.8])
@pytest.mark.parametrize("seed", range(3))
def test_vtrace_targets_and_advantages_agree_with_rlax(seed, decay):
    rewards, values, over, ratios = trajectory(seed)
    vtrace = jax.vmap(lambda *arrays: rlax.vtrace_td_error_and_advantage(*arrays, lambda_=decay))
    theirs = vtrace(values[:, :-1], values[:, 1:], rewards, GAMMA * ~over, ratios)
    ours = advantages(rewards, values[:, :-1], values[:, 1:], over, over, GAMMA, decay, np.minimum(ratios, 1))
    np.testing.assert_allclose(ours, theirs.errors, atol=1e-5)
    np.testing.assert_allclose(ours, theirs.pg_advantage, atol=1e-5)


@pytest.mark.parametrize(("terminated", "second"), [(False, 1 + GAMMA * 10), (True, 1.0)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(terminated, second):
    """The second step ends an episode whose final observation is worth 10. The third's reward is the next one's."""
    rewards, ended = np.array([[1.0, 1.0, 100.0]]), np.array([[False, True, False]])
    ours = advantages(rewards, np.zeros((1, 3)), np.array([[0.0, 10.0, 0.0]]), ended & terminated, ended, GAMMA, 1.0)
    np.testing.assert_allclose(ours, [[1 + GAMMA * second, second, 100]], rtol=1e-6)
