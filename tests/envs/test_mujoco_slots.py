import gymnasium as gym
import numpy as np
import pytest

from headrace import envs
from headrace.envs.gymnasium_slots import GymnasiumSlots
from headrace.envs.mujoco_slots import MujocoSlots

TASKS = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"]
OPTIONS = {"exclude_current_positions_from_observation": False, "ctrl_cost_weight": 0.3, "reset_noise_scale": 0.05}


def compare(factory, steps):
    """Steps the batch beside Gymnasium's own environments. Returns how many episodes terminated and timed out."""
    batch, originals = envs.slots(factory, 3, threads=2), [factory() for _ in range(3)]
    assert isinstance(batch, MujocoSlots)
    firsts = [env.reset(seed=seed)[0] for seed, env in enumerate(originals)]
    np.testing.assert_array_equal(batch.reset([0, 1, 2])["obs"], np.float32(firsts))
    random, space, ends = np.random.default_rng(0), originals[0].action_space, [0, 0]
    for _ in range(steps):
        actions = random.uniform(space.low, space.high, (3, *space.shape)).astype(np.float32)
        step = batch.step({"action": actions})
        ended = step.endings.slots.tolist() if step.endings else []
        for slot, env in enumerate(originals):
            observation, reward, terminated, truncated, _ = env.step(actions[slot])
            assert step.reward[slot] == pytest.approx(reward, rel=1e-5, abs=1e-5)
            assert (slot in ended) == (terminated or truncated)
            if slot in ended:
                assert step.endings.terminated[ended.index(slot)] == terminated
                np.testing.assert_array_equal(
                    step.endings.observation["obs"][ended.index(slot)], np.float32(observation)
                )
                ends[not terminated] += 1
                observation = env.reset()[0]
            np.testing.assert_array_equal(step.observation["obs"][slot], np.float32(observation))
    return ends


@pytest.mark.parametrize("task", TASKS)
def test_every_step_equals_gymnasiums(task):
    terminated, timed_out = compare(lambda: envs.make(task, {}), 1010)
    assert timed_out == 3 if task == "HalfCheetah-v5" else terminated > 0


@pytest.mark.parametrize("task", TASKS)
def test_options_and_time_limits_carry_over(task):
    # A robot that lies on the floor makes contacts that a healthy one never does.
    options = OPTIONS | ({} if task == "HalfCheetah-v5" else {"terminate_when_unhealthy": False})
    assert compare(lambda: envs.make(task, options, max_episode_steps=200), 410) == [0, 6]


@pytest.mark.parametrize("change", ["mass", "gravity", "friction"])
def test_a_model_changed_after_loading_keeps_its_change(change):
    def factory():
        env = envs.make("Hopper-v5", {})
        model = env.unwrapped.model
        {"mass": model.body_mass, "gravity": model.opt.gravity, "friction": model.geom_friction}[change][:] *= 0.5
        return env

    assert compare(factory, 100)[0] > 0


def test_the_stock_models_get_their_contacts_listed():
    assert envs.slots(lambda: envs.make("HalfCheetah-v5", {}), 2)._task.model.npair == 8


def test_a_wrapped_task_is_left_to_gymnasium():
    wrapped = envs.slots(lambda: gym.wrappers.TransformReward(envs.make("Hopper-v5", {}), lambda _: 7.0), 2)
    assert isinstance(wrapped, GymnasiumSlots)
    wrapped.reset([0, 1])
    assert wrapped.step({"action": np.zeros((2, 3), np.float32)}).reward.tolist() == [7, 7]
