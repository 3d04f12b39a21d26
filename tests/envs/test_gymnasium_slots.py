import threading

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Counter

from headrace import InputError, envs
from headrace.envs.gymnasium_slots import GymnasiumSlots

ACTIONS = {"action": np.zeros(2, np.int32)}


@pytest.mark.parametrize("threaded", [False, True])
def test_a_slot_resets_in_the_step_that_ends_it_and_keeps_its_final_observation(threaded):
    slots = GymnasiumSlots(lambda slot: Counter(length=2 + slot), 2, threaded)
    slots.reset([0, 1])
    steps = [slots.step(ACTIONS) for _ in range(4)]
    slots.close()
    assert [step.observation["obs"].ravel().tolist() for step in steps] == [[1, 1], [0, 2], [1, 0], [0, 1]]
    assert steps[0].endings is None
    endings = [
        (e.slots.tolist(), e.terminated.tolist(), e.observation["obs"].tolist(), e.success.tolist())
        for e in (step.endings for step in steps[1:])
    ]
    assert endings == [([0], [True], [[2]], [True]), ([1], [True], [[3]], [True]), ([0], [False], [[2]], [False])]


def test_threaded_slots_step_at_once_each_on_the_thread_that_made_it():
    meeting = threading.Barrier(2, timeout=30)

    class Meeting(Counter):
        def __init__(self, _):
            super().__init__()
            self.home = threading.get_ident()

        def step(self, action):
            meeting.wait()
            return self.count, float(self.home == threading.get_ident()), False, False, {}

    slots = GymnasiumSlots(Meeting, 2, threaded=True)
    slots.reset([0, 1])
    assert slots.step(ACTIONS).reward.tolist() == [1, 1]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "gymnasium.envs:CartPole-v1", "toy_envs:Counter"])
def test_each_form_of_id_makes_an_environment(env_id):
    env = envs.make(env_id, {}, max_episode_steps=1)
    env.reset()
    assert env.step(0)[3]


@pytest.mark.parametrize(
    ("env_id", "message"),
    [("Nope-v0", "doesn't exist"), ("nowhere:make", "cannot import"), ("os:getcwd", "not a gymnasium.Env")],
)
def test_a_bad_id_is_named(env_id, message):
    with pytest.raises(InputError, match=message):
        envs.make(env_id, {})


def test_no_two_slots_share_a_seed():
    seeds = [s for seed in range(3) for evaluation in (False, True) for s in envs.seeds(seed, 0, 50, evaluation)]
    assert len(set(seeds)) == len(seeds)
    assert envs.seeds(1, 10, 5) == envs.seeds(1, 0, 15)[10:]


def test_a_step_that_says_it_diverged_may_hold_a_nan():
    class Broken(gym.Env):
        observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

        def reset(self, seed=None):
            return np.ones(1), {}

        def step(self, action):
            return np.full(1, np.nan), np.nan, False, True, {"diverged": np.True_}

    slots = envs.slots(Broken, 2)
    step = slots.step({"action": np.zeros((2, 1))}).conformed(slots.spaces)
    assert (step.endings.diverged.tolist(), step.observation["obs"].tolist()) == ([True, True], [[1], [1]])
