from itertools import groupby, islice

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from gymnasium import spaces as gym

from headrace import algorithms, configure
from headrace.algorithms.values import Values
from headrace.errors import InputError
from headrace.models import noise
from headrace.services.learner.replay_device import ReplayDevice
from headrace.spaces import Privileged, Spaces

SPACES = Spaces(gym.Box(-5, 5, (3,)), gym.Box(-2, 2, (1,)))
RANDOM = np.random.default_rng(0)


def actor_of(name, spaces=SPACES):
    return algorithms.build(configure.build(configure.read(name) | {"env.count": 0}), spaces).actor


def test_the_projection_agrees_with_rlax_also_for_exact_hits_and_beyond_the_support():
    logits, returns = RANDOM.normal(size=(6, 11)).astype(np.float32), np.linspace(-5, 5, 11, dtype=np.float32)
    reward, discount = np.float32([0.3, 2, -9, 5, 0, 1.7]), np.float32([0.9, 1, 0.9, 0, 1, 0])
    moved = reward[:, None] + discount[:, None] * returns
    expected = jax.vmap(rlax.categorical_l2_project, (0, 0, None))(moved, jax.nn.softmax(logits), returns)
    np.testing.assert_allclose(Values(11, 5).target(logits, reward, discount), expected, atol=1e-5)


def test_a_squashed_samples_density_adds_up_to_one():
    gaussian = np.linspace(-6, 6, 4001, dtype=np.float32)[:, None]
    samples, log_probs = actor_of("sac").draw(jnp.tile(jnp.array([0.4, 1.0]), (4001, 1)), gaussian)
    assert np.trapezoid(np.exp(log_probs), samples[:, 0]) == pytest.approx(1, abs=1e-3)


def explored(name, steps, starting=lambda: np.zeros(500, bool)):
    actor = actor_of(name)
    uniforms = noise.uniform(0, np.arange(500), 0, actor.noise_width)
    return np.array([each.copy() for each in islice(actor.explore(uniforms, starting), steps)])


def test_flashsac_holds_its_noise_for_a_heavy_tailed_time():
    runs = [len(list(run)) for slot in explored("flashsac", 400)[:, :, 0].T for _, run in groupby(slot)]
    shares = np.bincount(runs)[1:] / len(runs)
    weights = np.arange(1.0, 17.0) ** -2
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.01)


def test_td3_draws_a_noise_level_for_each_episode():
    clock = iter(range(1, 99))
    noises = explored("td3", 6, lambda: np.arange(500) < 9 * (next(clock) == 3))
    changed = np.diff(noises, axis=0) != 0
    assert changed[:, :, 0].all()
    assert np.argwhere(changed[:, :, 1]).tolist() == [[2, slot] for slot in range(9)]


def test_flashsac_keeps_its_weights_at_fixed_lengths():
    body = actor_of("flashsac").body
    params = body.constrain(jax.tree.map(lambda x: 3 * x + 0.1, body.init(jax.random.key(0))[0]))
    np.testing.assert_allclose(np.linalg.norm(params["0.up.matrix"], axis=0), 1, atol=1e-5)
    assert np.linalg.norm(params["0.up.norm"]) == pytest.approx(np.sqrt(params["0.up.norm"].shape[1]), rel=1e-5)


def test_discrete_actions_are_refused():
    with pytest.raises(InputError, match="use ppo"):
        actor_of("sac", Spaces(gym.Box(-5, 5, (3,)), gym.Discrete(2)))


@pytest.mark.parametrize("privileged", [False, True])
@pytest.mark.parametrize("name", ["sac", "td3", "flashsac"])
def test_an_update_keeps_its_states_shapes_and_only_critics_see_what_is_privileged(name, privileged):
    parts = {"seen": gym.Box(-5, 5, (3,))} | ({"secret": Privileged(-5, 5, (4,))} if privileged else {})
    spaces = Spaces(gym.Dict(parts), SPACES.action_space)
    device = ReplayDevice(configure.build(configure.read(name) | {"env.count": 0}), spaces, 0)
    state = jax.eval_shape(device._algorithm.init, jax.random.key(0))
    update = jax.vmap(device._algorithm.update, (None, 0), axis_name=algorithms.DATA)
    after, _ = jax.eval_shape(update, state, {key: array[None] for key, array in device._example_batch().items()})
    assert [leaf.shape[1:] for leaf in jax.tree.leaves(after)] == [leaf.shape for leaf in jax.tree.leaves(state)]
    first = "embed.matrix" if name == "flashsac" else "hidden.0.kernel"
    assert state["actor"]["params"][first].shape[0] == 3
    assert state["critic"]["params"][0][first].shape[0] == 3 + 4 * privileged + 1
