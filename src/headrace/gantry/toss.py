"""Throwing a ball into a bin of 14 cm, which is 0.7 to 1 m away."""

import numpy as np

from headrace.codec import Array, Arrays
from headrace.gantry.machine import RATE_HZ, Gantry
from headrace.realtime import Limits

_START, _RELEASE, _STOP = 8, 18, 28  # frames
_RIM, _RADIUS, _WIDTH = 0.08, 0.02, 0.14
# The peak speeds along each axis that land the ball in the middle of a bin at these distances, found by simulating.
_DISTANCES, _SPEEDS = [0.7, 0.85, 1.0], [1.624, 1.828, 2.016]


class Toss(Gantry):
    """An action is x, z and the grip, which lets go above 0.5. The goal is the bin's distance.

    The script's fault: it throws too fast, by 2% for the nearest bin and up to 13% for the furthest.
    """

    limits = Limits("position", low=[-0.1, -0.1, -0.5], high=[1.0, 1.0, 1.5], max_speed=[4, 4, 30])
    frames, axes = 48, "xz"
    tool = '<geom size="0.01" contype="0" conaffinity="0"/>'
    world = f"""
        <body mocap="true">
          <geom type="box" size="0.005 0.07 0.1" pos="{-_WIDTH / 2 - 0.005} 0 {_RIM - 0.1}"/>
          <geom type="box" size="0.005 0.07 0.1" pos="{_WIDTH / 2 + 0.005} 0 {_RIM - 0.1}"/>
        </body>
        <geom type="plane" size="2 1 0.1" pos="0 0 {_RIM - 0.2}"/>
        <body>
          <joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/>
          <geom size="{_RADIUS}" mass="0.05" solref="0.009 1"/>
        </body>"""

    def place(self, random: np.random.Generator) -> Array:
        self.data.mocap_pos[0, :1] = goal = random.uniform(0.7, 1.0, 1)
        self._held = True
        return goal

    def script(self, faulty: bool) -> Array:
        frames, distance = np.arange(self.frames), self.goal[0]
        speed = np.interp(distance, _DISTANCES, _SPEEDS) * (1 + faulty * np.interp(distance, [0.7, 1], [0.02, 0.13]))
        share = np.clip((frames - _START) / (_STOP - _START), 0, 1)
        travel = speed * (_STOP - _START) / RATE_HZ / 2 * (share - np.sin(2 * np.pi * share) / (2 * np.pi))
        return np.column_stack([travel, travel, np.clip((frames - _RELEASE) / 3 + 2 / 3, 0, 1)])

    def follow(self, action: Array) -> None:
        if self._held:
            self.data.qpos[2:], self.data.qvel[2:] = self.data.qpos[:2], self.data.qvel[:2]
            self._held = action[2] < 0.5

    def observe(self) -> Arrays:
        return super().observe() | {"ball": np.concatenate([self.data.qpos[2:], self.data.qvel[2:]])}

    def succeeded(self) -> bool:
        x, z = self.data.qpos[2:]
        return bool(not self._held and abs(x - self.goal[0]) < _WIDTH / 2 and z < _RIM)
