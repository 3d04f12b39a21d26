"""Putting a peg of 8 mm into a socket, 15 mm deep, with 2.5 mm of clearance all round."""

import numpy as np

from headrace.codec import Array, Arrays
from headrace.gantry.machine import HOLD_FRAMES, Gantry, eased
from headrace.realtime import Limits

_HOLE, _DEPTH, _SIDES = 0.0065, 0.015, 20
_HARD = 'friction="2" solref="0.009 1" solimp="0.995 0.995 0.001"'
_OFFSET, _TWIST = np.array([0.0031, 0.0]), 0.06


def _wall(angle: float) -> str:
    middle = _HOLE + 0.01
    place = f'pos="{middle * np.cos(angle)} {middle * np.sin(angle)} -0.015" euler="0 0 {np.degrees(angle)}"'
    return f'<geom type="box" size="0.01 0.0043 0.015" {place} {_HARD}/>'


class Cap(Gantry):
    """The goal is the socket's place, within 4 cm of the middle.

    The script's fault: it sees the socket 3.1 mm too far along x, and turned about the middle by 0.06 rad.
    """

    limits = Limits("position", low=[-0.1, -0.1, -0.03], high=[0.1, 0.1, 0.1], max_speed=0.5)
    frames, axes = 54, "xyz"
    tool = f'<geom type="cylinder" size="0.004 0.02" pos="0 0 0.02" {_HARD}/>'
    world = f'<body mocap="true">{"".join(_wall(2 * np.pi * side / _SIDES) for side in range(_SIDES))}</body>'

    def place(self, random: np.random.Generator) -> Array:
        self.data.mocap_pos[0, :2] = goal = random.uniform(-0.04, 0.04, 2)
        return goal

    def script(self, faulty: bool) -> Array:
        frames, aim = np.arange(self.frames), self.aim() if faulty else self.data.mocap_pos[0, :2]
        height = 0.04 - 0.06 * eased(frames, 18, 50)
        return np.column_stack([np.outer(eased(frames, HOLD_FRAMES - 1, 30), aim), height])

    def aim(self) -> Array:
        aim: Array = self.goal + _OFFSET + _TWIST * self.goal[::-1] * [-1, 1]
        return aim

    def succeeded(self) -> bool:
        inside = np.linalg.norm(self.data.qpos[:2] - self.data.mocap_pos[0, :2]) < _HOLE
        return bool(inside and self.data.qpos[2] < -_DEPTH)


class CameraCap(Cap):
    """The socket is up to 4.5 mm from the goal along each axis, and only a camera above the goal shows where.

    The script's fault: it goes to the goal, and does not look.
    """

    _PIXELS = np.linspace(-0.0115, 0.0115, 24)

    def place(self, random: np.random.Generator) -> Array:
        goal = super().place(random)
        shift = random.uniform(-0.0045, 0.0045, 2)
        self.data.mocap_pos[0, :2] += shift
        distance = np.hypot(self._PIXELS - shift[0], self._PIXELS[::-1, None] - shift[1])
        metal = np.clip((distance - _HOLE) / 0.001 + 0.5, 0, 1)[..., None]  # drawn, so that it needs no OpenGL
        self._picture = (20 + metal * [150, 160, 180] + random.uniform(0, 8, (24, 24, 3))).astype(np.uint8)
        return goal

    def aim(self) -> Array:
        return self.goal

    def observe(self) -> Arrays:
        return super().observe() | {"camera": self._picture}
