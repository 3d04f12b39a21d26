import numpy as np
import pytest
from gymnasium import spaces as gym
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from strategies import SPACES

from headrace import InputError, codec
from headrace.envs.gymnasium_slots import stack
from headrace.spaces import Spaces, conform
from headrace.v1 import space_pb2 as pb

ANY = gym.Discrete(2)


@given(SPACES, SPACES)
def test_spaces_survive_the_wire(observation, action):
    back = Spaces.from_proto(Spaces(observation, action).to_proto())
    assert (back.observation_space, back.action_space) == (observation, action)


@given(SPACES)
def test_a_value_flattened_and_nested_again_is_itself(space):
    space.seed(0)
    spaces, value = Spaces(space, space), space.sample()
    flat = conform(spaces.observation, stack(spaces.observation, [space.sample(), value]))
    back = spaces.nest_action({key.replace("obs", "action", 1): array for key, array in flat.items()}, 1)
    assert space.contains(back)
    assert data_equivalence(gym.flatten(space, back), gym.flatten(space, value))


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (gym.Box(-1, 1, (3,)), r"shape \(2,\).*shape \(3,\)"),
        (gym.Box(-2, 1, (2,)), "other bounds"),
        (gym.MultiBinary(2), "discrete"),
        (gym.Dict(a=gym.Box(-1, 1, (2,))), "obs/a"),
    ],
)
def test_a_difference_is_named(theirs, message):
    with pytest.raises(InputError, match=message):
        Spaces(gym.Box(-1, 1, (2,)), ANY).require_same(Spaces(theirs, ANY))


def _nested(depth):
    return gym.Tuple([_nested(depth - 1)]) if depth else ANY


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (gym.Text(3), "Text spaces are not supported"),
        (_nested(17), "16 deep"),
        (gym.Discrete(10**8), "values or choices"),
        (gym.Dict({"a/b": ANY, "a": gym.Dict(b=ANY)}), "same path"),
        (gym.Dict({}), "from 1 to"),
    ],
)
def test_unusable_spaces_are_refused(space, message):
    with pytest.raises(InputError, match=message):
        Spaces(space, ANY)


def test_a_huge_box_is_refused_before_it_is_allocated():
    bound = codec.write(pb.Box().low, np.array(0.0))
    huge = pb.Space(box=pb.Box(shape=[2**20, 2**20], low=bound, high=bound))
    with pytest.raises(InputError, match="at most"):
        Spaces.from_proto(pb.Spaces(observation=huge, action=huge))


@pytest.mark.parametrize(
    ("space", "value"),
    [(gym.Box(-1, 1, ()), np.nan), (gym.Box(-1, 1, ()), 1e300), (gym.Discrete(3), 3), (gym.Discrete(3), 0.5)],
)
def test_values_that_would_spoil_training_are_refused(space, value):
    with pytest.raises(InputError, match="obs"):
        conform(Spaces(space, ANY).observation, {"obs": np.array([value])})
