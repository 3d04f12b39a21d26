"""Environments that cost what they are told to."""

import time
from typing import Any

import gymnasium as gym
import numpy as np


class Costly(gym.Env):
    """Waits for `sleep` seconds a step, and computes for `burn`. It observes 84x84x4 pixels if `image`."""

    action_space = gym.spaces.Discrete(4)

    def __init__(self, sleep: float = 0.0, burn: float = 0.0, image: bool = False) -> None:
        self.sleep, self.burn = sleep, burn
        self.observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8) if image else gym.spaces.Box(0, 1, (8,))
        self.seen = self.observation_space.sample()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        return self.seen, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self.sleep:
            time.sleep(self.sleep)
        start = time.thread_time()
        while time.thread_time() - start < self.burn:
            pass
        return self.seen, float(action == 0), False, False, {}
