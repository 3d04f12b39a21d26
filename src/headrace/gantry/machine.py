"""What the tasks share: the gantry as a `Robot`, and a script that demonstrates with one declared fault."""

from abc import ABC, abstractmethod
from typing import ClassVar

import mujoco
import numpy as np

from headrace.codec import Array, Arrays
from headrace.envs import mujoco_tuning
from headrace.errors import InputError
from headrace.realtime import Absolute, Feedback, Limits

RATE_HZ, _SUBSTEPS = 30.0, 8
HOLD_FRAMES = 6


def eased(frames: Array | int, start: float, stop: float) -> Array:
    """From 0 to 1 between those frames, with the least jerk."""
    share = np.clip((frames - start) / (stop - start), 0, 1)
    smooth: Array = share**3 * (10 - 15 * share + 6 * share**2)
    return smooth


class Gantry(ABC):
    """Every episode lasts `frames`, and its last reward is 1 for a success. Lengths are in metres.

    In a share `helped` of the episodes, a scripted human takes over, and plays the script without its fault.
    """

    rate_hz = RATE_HZ
    limits: ClassVar[Limits]
    frames: ClassVar[int]
    axes: ClassVar[str]
    tool: ClassVar[str]
    """The MJCF of what the carriage holds."""
    world: ClassVar[str]
    """Of all else. Its first body is a mocap one, which `place` moves."""

    def __init__(self, helped: float = 0.0) -> None:
        if not 0 <= helped <= 1:
            raise InputError("helped must be from 0 to 1")
        joints = "".join(f'<joint name="{axis}" type="slide" axis="{_AXES[axis]}"/>' for axis in self.axes)
        servos = "".join(f'<position joint="{axis}" kp="1600" kv="80"/>' for axis in self.axes)
        self.model = mujoco.MjModel.from_xml_string(
            f"""<mujoco>
              <option timestep="{1 / RATE_HZ / _SUBSTEPS}" integrator="implicitfast"/><size memory="100K"/>
              <worldbody>
                <body gravcomp="1">
                  <inertial pos="0 0 0" mass="1" diaginertia="1e-3 1e-3 1e-3"/>{joints}{self.tool}
                </body>
                {self.world}
              </worldbody>
              <actuator>{servos}</actuator>
            </mujoco>"""
        )
        self.data, self._helped, self._moving = mujoco.MjData(self.model), helped, len(self.axes)
        mujoco_tuning.stop_profiler()
        self.reset(0)

    @abstractmethod
    def place(self, random: np.random.Generator) -> Array:
        """Sets up an episode, and returns its goal."""

    @abstractmethod
    def script(self, faulty: bool) -> Array:
        """[frames, d]: this episode's actions. The first 6 hold."""

    @abstractmethod
    def succeeded(self) -> bool: ...

    def reset(self, seed: int) -> Array:
        mujoco.mj_resetData(self.model, self.data)
        random, self.frame = np.random.default_rng(seed), 0
        self.goal = self.place(random)
        self._help = self.script(faulty=False) if random.random() < self._helped else None
        start: Array = self.script(faulty=False)[0]
        self.data.qpos[: self._moving] = start[: self._moving]
        return start

    def observe(self) -> Arrays:
        position = self.data.qpos[: self._moving].copy()
        return {"time": np.array([self.frame / RATE_HZ]), "goal": self.goal, "position": position}

    def act(self, action: Array) -> Feedback:
        self.data.ctrl[:] = action[: self._moving]
        mujoco.mj_step(self.model, self.data, _SUBSTEPS)
        self.frame += 1
        self.follow(action)
        if self.frame < self.frames:
            return Feedback()
        return Feedback(float(won := self.succeeded()), True, won)

    def follow(self, action: Array) -> None:  # noqa: B027
        """Whatever else happens in a frame."""

    def stop(self) -> None:  # noqa: B027
        """A simulation stops when it is no longer stepped."""

    def operator(self) -> Absolute | None:
        return None if self._help is None else Absolute(self._help[self.frame])


_AXES = {"x": "1 0 0", "y": "0 1 0", "z": "0 0 1"}
