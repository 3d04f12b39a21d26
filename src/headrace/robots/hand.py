"""A hand that turns an object about the vertical, sensing only its own joints."""

from typing import Any, ClassVar

import numpy as np

from headrace.codec import Array, Arrays
from headrace.config import key
from headrace.errors import InputError
from headrace.robots import rotations
from headrace.robots.settings import Settings
from headrace.robots.task import MODELS, Task, squares
from headrace.robots.terms import observation, privileged, reward

MAX_DRIFT = 0.06


class HandSettings(Settings):
    object: str = key("object", "The body to turn. It needs a free joint.")


class Hand(Task):
    """An episode succeeds if the object makes a whole turn anticlockwise, and stays within 6 cm of its start."""

    Settings = HandSettings
    settings: HandSettings
    defaults: ClassVar = {
        "model": MODELS / "hand.xml",
        "stiffness": 3.0,
        "damping": 0.1,
        "control_seconds": 0.05,
        "substeps": 10,
        "action_scale": 1 / 12,
        "action_limit": 1.0,
        "history": 3,
    }
    joint_velocities = last_action = action_rate = None  # type: ignore[assignment]

    def prepare(self) -> None:
        self._object = self.scene.named("body", self.settings.object)
        if self._object.dofnum[0] != 6:
            raise InputError(f"object: the body {self.settings.object!r} has no free joint")
        self._moves = slice(first := self._object.dofadr[0], first + 6)
        self._rest = self.scene.posed(self.scene.home).xpos[self._object.id].copy()
        self._turned = np.zeros(self.count)
        self._orientation = self._earlier = np.tile([1.0, 0, 0, 0], (self.count, 1))

    def begin(self, slots: Array) -> tuple[Array, Array]:
        qpos, qvel = super().begin(slots)
        nudged = self.home + self.draws.within(slots, 0.05, len(self.home))
        qpos[:, self.scene.positions] = nudged.clip(*self.scene.limits)
        self._turned[slots] = 0
        return qpos, qvel

    def to_targets(self, action: Array) -> Array:
        self._earlier = self._orientation
        targets: Array = (self.targets + self.settings.action_scale * action).clip(*self.scene.limits)
        return targets

    def sense(self) -> None:
        physics, (stiffness, damping, effort) = self.physics, self.scene.servos
        self._orientation = physics.body_orientations[:, self._object.id].copy()
        # Over the whole step, so that a rattle does not count as a turn.
        self._spin = rotations.between(self._earlier, self._orientation)[:, 2] / self.settings.control_seconds
        self._speeds = physics.qvel[:, self.scene.velocities]
        pull = stiffness * (self.targets - physics.qpos[:, self.scene.positions]) - damping * self._speeds
        self._torques = pull.clip(-effort, effort)

    def failed(self) -> Array:
        return squares(self.object_offset()) > MAX_DRIFT**2

    def advance(self) -> None:
        self._turned += self._spin * self.settings.control_seconds

    def judge(self, slots: Array, failed: Array) -> tuple[Array, Arrays]:
        turns = self._turned[slots] / (2 * np.pi)
        return ~failed & (turns >= 1), {"turns": turns, "dropped": failed}

    def manifest(self) -> dict[str, Any]:
        return super().manifest() | {"target": "clip(target + action_scale * action, low, high), from the position"}

    @observation()
    def joint_targets(self) -> Array:
        """Each servo's target minus its home."""
        offsets: Array = self.targets - self.home
        return offsets

    @privileged
    def object_offset(self) -> Array:
        offset: Array = self.physics.body_positions[:, self._object.id] - self._rest
        return offset

    @privileged
    def object_velocity(self) -> Array:
        """Linear and angular, in the world."""
        moves = self.physics.qvel[:, self._moves]
        return np.hstack([moves[:, :3], rotations.rotate(self._orientation, moves[:, 3:])])

    @reward(1.25)
    def spin(self) -> Array:
        spin: Array = self._spin.clip(-1.0, 1.0)
        return spin

    @reward(-0.3)
    def object_speed(self) -> Array:
        speed: Array = np.abs(self.physics.qvel[:, self._moves][:, :3]).sum(1)
        return speed

    @reward(-0.1)
    def pose(self) -> Array:
        return squares(self.joint_positions())

    @reward(-0.1)
    def torque(self) -> Array:
        return squares(self._torques)

    @reward(-0.5)
    def work(self) -> Array:
        return squares((self._torques * self._speeds).sum(1))

    @reward(-40.0)
    def drop(self) -> Array:
        return self.failed()
