"""A humanoid that follows a motion clip."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import mujoco
import numpy as np

from headrace.codec import Array, Arrays
from headrace.config import key
from headrace.robots import clip, rotations
from headrace.robots.settings import Settings
from headrace.robots.task import MODELS, FloatingTask, near, squares
from headrace.robots.terms import observation, privileged, reward

MAX_HEIGHT_ERROR, MAX_BODY_ERROR = 0.25, 0.1


class TrackingSettings(Settings):
    clip: Path = key(MODELS / "exercise.csv", "The motion, as CSV.")
    bodies: tuple[str, ...] = key((), "Those whose motion is compared. Empty: all of the robot's.")


class Motion(NamedTuple):
    """Of the compared bodies, the first of which is the base. Each is [frames or slots, bodies, ...], in the world."""

    positions: Array
    orientations: Array
    velocities: Array  # over the step before
    spins: Array


class HumanoidTrack(FloatingTask):
    """An episode starts at a random frame in the clip's first three quarters, and is cut short at its end.

    It succeeds if no body's height is ever 0.25 m off, and bodies are within 0.1 m of their places on average.
    """

    Settings = TrackingSettings
    settings: TrackingSettings
    defaults: ClassVar = {
        "model": MODELS / "humanoid.xml",
        "substeps": 3,
        "randomise": {"base_mass": 1.5, "centre_of_mass": 0.05, "push": 0.2},
    }

    @cached_property
    def _clip(self) -> tuple[list[int], Array, Array, Motion]:
        scene, seconds = self.scene, self.settings.control_seconds
        named = [scene.named("body", name).id for name in self.settings.bodies]
        bodies = list(dict.fromkeys([scene.base, *(named or np.flatnonzero(scene.model.body_rootid == scene.base))]))
        qpos, data = clip.read(self.settings.clip, scene, seconds), scene.posed(scene.home)
        qvel, poses = np.zeros((len(qpos), scene.model.nv)), np.zeros((len(qpos), len(bodies), 7))
        for frame, data.qpos[:] in enumerate(qpos):
            mujoco.mj_kinematics(scene.model, data)
            poses[frame] = np.hstack([data.xpos[bodies], data.xquat[bodies]])
            mujoco.mj_differentiatePos(scene.model, qvel[frame], seconds, *qpos[max(frame - 1, 0) :][:2])
        earlier = np.concatenate([poses[:1], poses[:-1]])
        return bodies, qpos, qvel, _motion(earlier, poses, seconds)

    def prepare(self) -> None:
        self._bodies, self._qpos, self._qvel, self._reference = self._clip
        self._starts, self._errors = np.zeros(self.count, np.intp), np.zeros(self.count)
        self._poses = self._earlier = np.tile([0.0, 0, 0, 1, 0, 0, 0], (self.count, len(self._bodies), 1))

    def begin(self, slots: Array) -> tuple[Array, Array]:
        starts = self._starts[slots] = self.draws.uniform(slots, 0, 0.75 * (len(self._qpos) - 1)).astype(np.intp)
        self._errors[slots] = 0
        qpos, qvel = self._qpos[starts], self._qvel[starts]
        qpos[:, 2] += 0.005
        nudged = qpos[:, self.scene.positions] + self.draws.within(slots, 0.03, len(self.home))
        qpos[:, self.scene.positions] = nudged.clip(*self.scene.limits)
        return qpos, qvel

    def to_targets(self, action: Array) -> Array:
        following = np.minimum(self._frames + 1, len(self._qpos) - 1)
        targets: Array = self._qpos[following][:, self.scene.positions] + self.settings.action_scale * action
        self._earlier = self._poses
        return targets

    def sense(self) -> None:
        super().sense()
        physics, bodies = self.physics, self._bodies
        self._frames = np.minimum(self._starts + self.steps, len(self._qpos) - 1)
        self._poses = np.concatenate([physics.body_positions[:, bodies], physics.body_orientations[:, bodies]], axis=2)
        self._own = own = _motion(self._earlier, self._poses, self.settings.control_seconds)
        self._wanted = wanted = Motion(*(array[self._frames] for array in self._reference))
        # A robot drifts, so bodies are compared with the clip as if that had drifted along the floor, and turned, too.
        turn = rotations.heading(own.orientations[:, :1]) - rotations.heading(wanted.orientations[:, :1])
        self._turn, level = rotations.about_z(turn), np.array([1.0, 1.0, 0.0])
        places = rotations.rotate(self._turn, wanted.positions - level * wanted.positions[:, :1])
        self._misses = own.positions - level * own.positions[:, :1] - places
        self._base_turn = rotations.between(own.orientations[:, 0], wanted.orientations[:, 0])

    def failed(self) -> Array:
        lost: Array = (np.abs(self._misses[..., 2]).max(1) > MAX_HEIGHT_ERROR) | (squares(self._base_turn[:, :2]) > 0.8)
        return lost

    def out_of_time(self) -> Array:
        over: Array = super().out_of_time() | (self._frames == len(self._qpos) - 1)
        return over

    def advance(self) -> None:
        self._errors += np.linalg.norm(self._misses, axis=2).mean(1)

    def judge(self, slots: Array, failed: Array) -> tuple[Array, Arrays]:
        error = self._errors[slots] / self.steps[slots]
        return ~failed & (error < MAX_BODY_ERROR), {"body_error": error, "fell": failed}

    def manifest(self) -> dict[str, Any]:
        """With the clip at the control rate, since the observations need it. `frame` counts control steps along it."""
        frames = {
            "positions": self._qpos[:, self.scene.positions],
            "velocities": self._qvel[:, self.scene.velocities],
            "base_orientation": self._qpos[:, 3:7],
        }
        return super().manifest() | {
            "target": "clip.positions[frame + 1] + action_scale * action",
            "clip": {name: rows.round(6).tolist() for name, rows in frames.items()},
        }

    @observation()
    def clip_positions(self) -> Array:
        """clip.positions[frame], minus home."""
        offsets: Array = self._qpos[self._frames][:, self.scene.positions] - self.home
        return offsets

    @observation()
    def clip_velocities(self) -> Array:
        """clip.velocities[frame]."""
        return self._qvel[self._frames][:, self.scene.velocities]

    @observation(noise=0.05)
    def clip_turn(self) -> Array:
        """The turn from the base to clip.base_orientation[frame] (wxyz), as a rotation vector in the base's frame."""
        return rotations.unrotate(self._own.orientations[:, 0], self._base_turn)

    @privileged
    def clip_offset(self) -> Array:
        own, wanted = self._own, self._wanted
        return rotations.unrotate(own.orientations[:, 0], wanted.positions[:, 0] - own.positions[:, 0])

    @reward(0.5)
    def base_position(self) -> Array:
        return _close(self._own.positions[:, :1] - self._wanted.positions[:, :1], 0.3)

    @reward(0.5)
    def base_orientation(self) -> Array:
        return _close(self._base_turn[:, None], 0.4)

    @reward(1.0)
    def body_positions(self) -> Array:
        return _close(self._misses, 0.15)

    @reward(1.0)
    def body_orientations(self) -> Array:
        wanted = rotations.multiply(self._turn, self._wanted.orientations)
        return _close(rotations.between(self._own.orientations, wanted), 0.4)

    @reward(1.0)
    def body_velocities(self) -> Array:
        return _close(self._own.velocities - rotations.rotate(self._turn, self._wanted.velocities), 1.0)

    @reward(1.0)
    def body_spins(self) -> Array:
        return _close(self._own.spins - rotations.rotate(self._turn, self._wanted.spins), np.pi)


def _motion(earlier: Array, poses: Array, seconds: float) -> Motion:
    """From poses [..., 7] that are `seconds` apart."""
    velocities, spins = poses[..., :3] - earlier[..., :3], rotations.between(earlier[..., 3:], poses[..., 3:])
    return Motion(poses[..., :3], poses[..., 3:], velocities / seconds, spins / seconds)


def _close(errors: Array, width: float) -> Array:
    """[N], for the root mean square of errors [N, bodies, 3]."""
    return near(np.sqrt(squares(errors) / errors.shape[1]), width)
