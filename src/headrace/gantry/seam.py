"""Running a blade of 1 mm along 10 cm of a 3.6 mm gap, touching neither flap."""

import mujoco
import numpy as np

from headrace.codec import Array, Arrays
from headrace.gantry.machine import HOLD_FRAMES, Gantry, eased
from headrace.realtime import Limits

_LENGTH, _GAP = 0.1, 0.0036


class Seam(Gantry):
    """The goal is where the seam starts across the table, within 3 cm of the middle, and its slope, within 0.15.

    The script's fault: it goes 1.7 mm too far to the left, and overestimates the start by 4.5% and the slope by 7%.
    """

    limits = Limits("position", low=[-0.06, -0.08], high=[0.14, 0.08], max_speed=0.5)
    frames, axes = 66, "xy"
    tool = '<geom type="cylinder" size="0.0005 0.01" contype="0" conaffinity="0"/>'
    world = "<body mocap='true'>{}</body>".format(
        "".join(
            f'<geom type="box" size="0.05 0.03 0.002" pos="0.05 {side * (0.03 + _GAP / 2)} 0"/>' for side in (-1, 1)
        )
    )

    def place(self, random: np.random.Generator) -> Array:
        start, slope = goal = random.uniform([-0.03, -0.15], [0.03, 0.15])
        half = np.arctan(slope) / 2
        self.data.mocap_pos[0, 1], self.data.mocap_quat[0] = start, [np.cos(half), 0, 0, np.sin(half)]
        self._touched = False
        return goal

    def script(self, faulty: bool) -> Array:
        frames, (start, slope) = (
            np.arange(self.frames),
            self.goal * [1.045, 1.07] + [0.0017, 0] if faulty else self.goal,
        )
        along = -0.02 + (_LENGTH + 0.035) * eased(frames, 16, 63)
        return np.column_stack([along, eased(frames, HOLD_FRAMES - 1, 22) * (start + slope * along)])

    def follow(self, action: Array) -> None:
        self._touched |= min(mujoco.mj_geomDistance(self.model, self.data, 0, flap, 0.01, None) for flap in (1, 2)) <= 0

    def observe(self) -> Arrays:
        return super().observe() | {"touched": np.array([self._touched], np.float32)}

    def succeeded(self) -> bool:
        x, y = self.data.qpos
        return bool(not self._touched and x > _LENGTH and abs(y - self.goal[0] - self.goal[1] * x) < 0.02)
