"""Small environments whose right answers are known. Runs name them as `toy_envs:NAME`."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes its step number in an array that it reuses. Even episodes terminate, and odd ones time out."""

    observation_space = spaces.Box(0, 100, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3):
        self.length, self.episode, self.count = length, -1, np.zeros(1)

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        over, even = self.count[0] == self.length, self.episode % 2 == 0
        return self.count, 1.0, over and even, over and not even, {"is_success": even}


class Copy(gym.Env):
    """Uses every kind of space. Each of five parts of the action earns up to 1 for matching what is seen."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8, 1), np.uint8),
        level=spaces.Box(100, 200, (1,)),
        rest=spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
    )
    action_space = spaces.Dict(
        bright=spaces.Discrete(2),
        level=spaces.Box(100, 200, (1,)),
        rest=observation_space["rest"],
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random = self.np_random
        self.bright = int(random.integers(2))
        self.seen = {
            "image": np.full((8, 8, 1), 200 * self.bright, np.uint8),
            "level": random.uniform(100, 200, 1).astype(np.float32),
            "rest": (int(random.integers(5, 8)), random.integers([2, 3]), random.integers(2, size=2).astype(np.int8)),
        }
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = (action["bright"] == self.bright) + 1 - abs(action["level"][0] - self.seen["level"][0]) / 50
        reward += sum(np.mean(np.equal(a, b)) for a, b in zip(action["rest"], self.seen["rest"], strict=True))
        return self.seen, float(reward), True, False, {"success": reward > 4}


class Aim(gym.Env):
    """One step, which earns 1 for naming the target that is seen. It can be made slow, heavy or faulty."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def __init__(self, sleep=0.0, burn=0.0, fault=None, after=0, pids=None):
        self.sleep, self.burn, self.fault, self.after, self.steps = sleep, burn, fault, after, 0
        self.pids = pids
        if fault == "stall":
            time.sleep(600)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.pace = self.np_random.choice([0.2, 1.0, 5.0])
        self.target = int(self.np_random.integers(2))
        return self.target, {}

    def step(self, action):
        self.steps += 1
        if self.sleep:
            time.sleep(self.sleep * self.pace)
        start = time.thread_time()
        while time.thread_time() - start < self.burn:
            pass
        if self.pids and self.steps == 60:  # later than any step of the gateway's trial
            (Path(self.pids) / str(os.getpid())).touch()
        reward = float(action == self.target)
        if self.steps > self.after:
            if self.fault == "raise":
                raise ValueError("the gears are stuck")
            if self.fault == "hang":
                time.sleep(600)
            if self.fault == "crash":
                os._exit(0)
            if self.fault == "spoil":
                reward = float("nan")
        return self.target, reward, True, False, {}


def text():
    env = Aim()
    env.observation_space = spaces.Text(5)
    return env


def odd_pendulum(gain):
    """Pendulum with its rewards multiplied, and its torque given from 10 to 50."""
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(10), np.float32(50))
    return gym.wrappers.TransformReward(env, lambda reward: gain * reward)
