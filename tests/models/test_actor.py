import jax
import numpy as np
import pytest
from flax import nnx
from gymnasium import spaces as gym
from hypothesis import given, settings
from scipy import special, stats
from strategies import SPACES

from headrace import config
from headrace.envs.gymnasium_slots import stack
from headrace.models import noise, normaliser
from headrace.models.actions import GREEDY, Actions
from headrace.models.actor import Actor
from headrace.models.features import Encoder
from headrace.models.networks import convolve_by_patches
from headrace.spaces import Spaces

ANY = gym.Discrete(2)
MIXED = Actions(Spaces(ANY, gym.Tuple([gym.MultiDiscrete([3, 2, 3]), gym.Box(-1, 1, (2,))])))
OUTPUTS, LOG_STD = np.random.default_rng(0).normal(size=10).astype(np.float32), np.float32([-1, 0.5])
CHOICES = [special.softmax(OUTPUTS[start:stop].astype(float)) for start, stop in [(2, 5), (5, 7), (7, 10)]]


def draw(rows, width):
    return next(noise.uniform(0, np.arange(rows), 0, width))


def test_log_probability_and_entropy_agree_with_scipy():
    outputs, gaussian = np.tile(OUTPUTS, (20, 1)), stats.norm(OUTPUTS[:2], np.exp(LOG_STD))
    samples = np.asarray(MIXED.sample(outputs, LOG_STD, draw(20, 10)))
    discrete = sum(np.log(chances[samples[:, 2 + n].astype(int)]) for n, chances in enumerate(CHOICES))
    expected = gaussian.logpdf(samples[:, :2]).sum(1) + discrete
    np.testing.assert_allclose(MIXED.log_prob(outputs, LOG_STD, samples), expected, rtol=1e-5)
    entropy = gaussian.entropy().sum() + sum(map(stats.entropy, CHOICES))
    np.testing.assert_allclose(MIXED.entropy(outputs, LOG_STD), entropy, rtol=1e-5)


def test_samples_follow_their_distribution():
    samples = np.asarray(MIXED.sample(np.tile(OUTPUTS, (20_000, 1)), LOG_STD, draw(20_000, 10)))
    for n in range(2):
        assert stats.kstest(samples[:, n], stats.norm(OUTPUTS[n], np.exp(LOG_STD[n])).cdf).pvalue > 0.001
    for n, chances in enumerate(CHOICES):
        np.testing.assert_allclose(np.bincount(samples[:, 2 + n].astype(int)) / 20_000, chances, atol=0.012)


def test_greedy_noise_gives_the_most_likely_action():
    sample = MIXED.sample(OUTPUTS[None], LOG_STD, np.full((1, 10), GREEDY, np.float32))[0]
    assert sample.tolist() == [*OUTPUTS[:2], *map(np.argmax, CHOICES)]


def test_noise_depends_on_seed_slot_and_step_alone():
    def take(seed, slots, first_step):
        source = noise.uniform(seed, np.array(slots), first_step, 6)
        return np.array([next(source) for _ in range(3000)])

    wide = take(1, [3, 4, 5], 0)
    np.testing.assert_array_equal(take(1, [4], 7)[:-7, 0], wide[7:, 1])
    series = [wide[:-1, 0, 0], wide[1:, 0, 0], wide[:-1, 1, 0], wide[:-1, 0, 1], take(2, [3], 0)[:-1, 0, 0]]
    assert np.abs(np.corrcoef(series) - np.eye(5)).max() < 0.07


def test_actions_are_scaled_to_each_dimensions_bounds():
    box = gym.Box(np.float32([0, -4, -np.inf]), np.float32([10, 0, np.inf]))
    samples = np.float32([[-1, 1, 30], [0, 0, 0], [5, -5, -30]])
    assert Actions(Spaces(ANY, box)).to_env(samples)["action"].tolist() == [[0, 0, 30], [5, -2, 0], [10, -4, -30]]


@settings(max_examples=15)
@given(SPACES, SPACES)
def test_any_spaces_get_actions_that_they_contain(observation_space, action_space):
    spaces = Spaces(observation_space, action_space)
    actor = Actor(config.Network(hidden=(4,), log_std=1), spaces)
    observation_space.seed(0)
    observation = stack(spaces.observation, [observation_space.sample() for _ in range(5)])
    act = jax.jit(lambda *inputs: actor.act(actor.init(jax.random.key(0)), *inputs))
    samples, log_probs = act(observation, draw(5, actor.actions.outputs))
    actions = actor.actions.to_env(np.asarray(samples))
    assert all(action_space.contains(spaces.nest_action(actions, row)) for row in range(5))
    assert np.isfinite(log_probs).all()


@pytest.mark.parametrize(
    ("shape", "image"),
    [((40, 50), (40, 50, 1)), ((40, 50, 3), (40, 50, 3)), ((4, 40, 50), (40, 50, 4)), ((2, 40, 50, 3), (40, 50, 6))],
)
def test_images_of_each_layout_become_height_width_channels(shape, image):
    spaces = Spaces(gym.Box(0, 255, shape, np.uint8), ANY)
    assert Encoder(spaces, normalise=True)({}, spaces.empty_observation(2)).images["obs"].shape == (2, *image)


@pytest.mark.parametrize(("size", "stride"), [(8, 4), (4, 2), (3, 1)])
def test_a_convolution_by_patches_agrees_with_flax(size, stride):
    layer = nnx.Conv(3, 5, (size, size), stride, padding="VALID", bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    image = np.random.default_rng(0).normal(size=(2, 19, 22, 3)).astype(np.float32)
    np.testing.assert_allclose(convolve_by_patches(layer, image), layer(image), atol=1e-4)


def test_the_normaliser_agrees_with_numpy_across_batches_and_devices():
    values = np.random.default_rng(0).normal([5, -300], [0.1, 20], (3, 4, 25, 2)).astype(np.float32)
    moments = normaliser.init((2,))
    for batch in values + np.arange(3)[:, None, None, None]:
        moments = jax.vmap(normaliser.update, (None, 0, None), None, axis_name="data")(moments, batch, "data")
    everything = (values + np.arange(3)[:, None, None, None]).reshape(-1, 2)
    np.testing.assert_allclose(moments["mean"], everything.mean(0), rtol=1e-5)
    np.testing.assert_allclose(moments["variance"], everything.var(0), rtol=1e-4)
