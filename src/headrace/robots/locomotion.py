"""Legged robots that follow velocity commands, on flat or rough ground."""

from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import AfterValidator

from headrace.codec import Array, Arrays
from headrace.config import Float, key
from headrace.robots import rotations, terrain
from headrace.robots.feet import Feet
from headrace.robots.settings import Settings
from headrace.robots.task import MODELS, FloatingTask, near, squares
from headrace.robots.terms import observation, privileged, reward

MAX_VELOCITY_ERROR, MAX_YAW_RATE_ERROR = 0.2, 0.3
_TOUCHING = 0.01  # m: a foot that is nearer to the ground than this counts as on it


def _ordered(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] > ends[1]:
        raise ValueError("a range's lower end comes first")
    return ends


Range = Annotated[tuple[Float, Float], AfterValidator(_ordered)]


class LocomotionSettings(Settings):
    feet: tuple[str, ...] = key((), "Their bodies. Empty: those that reach the floor in the home pose.")
    forward: Range = key((-0.6, 1.0), "The range of commands along x, in m/s.")
    sideways: Range = key((-0.4, 0.4), "Along y, in m/s.")
    turning: Range = key((-0.8, 0.8), "About z, in rad/s.")
    command_seconds: Float = key(10.0, "Between new commands.", gt=0)
    averaging_seconds: Float = key(0.0, "Velocities are averaged over about this long before they are compared.", ge=0)
    gait_hz: Float = key(2.0, "Steps that each foot takes in a second.", gt=0)
    swing_height: Float = key(0.08, "How high a foot should lift, in m.", gt=0)
    height: Float | None = key(None, "Where the base should be, in m. Unset: 96% of its height at home.", gt=0)
    terrain: Literal["flat", "rough"] = key("flat", "On rough ground each slot has a level, which follows its results.")
    roughness: Float = key(0.2, "From the hardest level's deepest hollow to its highest top, in m.", gt=0, le=1)


class Locomotion(FloatingTask):
    """An episode succeeds with no fall, and mean errors under 0.2 m/s and 0.3 rad/s."""

    Settings = LocomotionSettings
    settings: LocomotionSettings
    legs: ClassVar[int]

    def furnish(self, spec: Any) -> None:
        self._terrain = terrain.Terrain(self.settings.roughness) if self.settings.terrain == "rough" else None
        if self._terrain:
            self._terrain.furnish(spec)
        else:
            super().furnish(spec)

    def prepare(self) -> None:
        settings, everyone = self.settings, np.arange(self.count)
        self.feet = Feet(self.scene, settings.feet, self.legs)
        self._height = settings.height or 0.96 * self.feet.standing_height
        ahead, left = self.feet.at_home[:, :2].T > 0
        self._lags = 0.5 * (left ^ (ahead & (self.legs > 2)))  # diagonal feet go together, in a trot
        self._commands, self._pace = np.zeros((2, self.count, 3))
        self._errors, self._paced_at = np.zeros((self.count, 2)), np.zeros(self.count, np.int64)
        # Starting on every level means that an evaluation covers them all.
        self._levels = self.draws.uniform(everyone, 0, terrain.LEVELS).astype(np.intp)

    def begin(self, slots: Array) -> tuple[Array, Array]:
        qpos, qvel = super().begin(slots)
        self._draw_commands(slots)
        self._errors[slots], self._pace[slots], self._paced_at[slots] = 0, 0, -1
        qpos[:, 2] = self.feet.standing_height + 0.01
        qpos[:, 3:7] = rotations.about_z(self.draws.within(slots, np.pi))
        nudged = self.home + self.draws.within(slots, 0.05, len(self.home))
        qpos[:, self.scene.positions] = nudged.clip(*self.scene.limits)
        qvel[:, :6] = self.draws.within(slots, 0.2, 6)
        if self._terrain:
            qpos[:, :2] = self._terrain.middles(self._levels[slots]) + self.draws.within(slots, terrain.PERIOD / 2, 2)
            soles = qpos[:, None, :2] + rotations.rotate(qpos[:, None, 3:7], self.feet.at_home)[..., :2]
            qpos[:, 2] += self._terrain.height(soles).max(1)
        return qpos, qvel

    def sense(self) -> None:
        super().sense()
        centres = self.feet.centres(self.physics)
        ground = self._terrain.height(centres[..., :2]) if self._terrain else np.zeros((1, 1))
        self._clearances = centres[..., 2] - self.feet.at_home[:, 2] - ground
        self._base_height = self.physics.qpos[:, 2] - ground.mean(1)
        self._cycles = self.steps * (self.settings.control_seconds * self.settings.gait_hz)
        # Each foot should be in the air for 40% of a cycle, on an arc.
        swing = (self._cycles[:, None] + self._lags) % 1 / 0.4
        self._arcs = np.where(swing < 1, np.sin(np.pi * swing), 0)
        kept = self.settings.averaging_seconds / (self.settings.averaging_seconds + self.settings.control_seconds)
        now = np.column_stack([self.base_velocity()[:, :2], self.gyro()[:, 2]])
        fresh = self._paced_at != self.steps  # this also runs when other slots are reset
        self._pace[fresh] = kept * self._pace[fresh] + (1 - kept) * now[fresh]
        self._paced_at[:] = self.steps
        self._velocity_error = np.sqrt(squares(self._pace[:, :2] - self._commands[:, :2]))
        self._yaw_rate_error = np.abs(self._pace[:, 2] - self._commands[:, 2])

    def failed(self) -> Array:
        fallen: Array = (self.gravity()[:, 2] > -0.5) | (self._base_height < 0.55 * self._height)
        return fallen

    def advance(self) -> None:
        self._errors[:, 0] += self._velocity_error
        self._errors[:, 1] += self._yaw_rate_error
        every = max(1, round(self.settings.command_seconds / self.settings.control_seconds))
        if (due := np.flatnonzero(self.steps % every == 0)).size:
            self._draw_commands(due)
        if self._terrain:
            periods = np.round((self.physics.qpos[:, :2] - self._terrain.middles(self._levels)) / terrain.PERIOD)
            if (strayed := np.flatnonzero(periods.any(1))).size:
                qpos = self.physics.qpos[strayed]
                qpos[:, :2] -= terrain.PERIOD * periods[strayed]
                self.physics.set_state(strayed, qpos, self.physics.qvel[strayed])

    def judge(self, slots: Array, failed: Array) -> tuple[Array, Arrays]:
        velocity_error, yaw_rate_error = self._errors[slots].T / self.steps[slots]
        success = ~failed & (velocity_error < MAX_VELOCITY_ERROR) & (yaw_rate_error < MAX_YAW_RATE_ERROR)
        measures = {"velocity_error": velocity_error, "yaw_rate_error": yaw_rate_error, "fell": failed}
        if self._terrain:
            measures["level"] = levels = self._levels[slots]
            moved = np.maximum(levels + success - failed, 0)
            # One that has passed the last level starts on any, so that the easier ones are not forgotten.
            self._levels[slots] = np.where(moved < terrain.LEVELS, moved, self.draws.uniform(slots, 1, terrain.LEVELS))
        return success, measures

    def manifest(self) -> dict[str, Any]:
        ranges = {name: getattr(self.settings, name) for name in ("forward", "sideways", "turning")}
        return super().manifest() | {"gait_hz": self.settings.gait_hz, "command_ranges": ranges}

    def _draw_commands(self, slots: Array) -> None:
        low, high = np.array([self.settings.forward, self.settings.sideways, self.settings.turning]).T
        self._commands[slots] = self.draws.uniform(slots, low, high, 3)

    @observation()
    def command(self) -> Array:
        """The wanted velocity forward and to the left, in m/s, and about z, in rad/s."""
        return self._commands

    @observation()
    def gait_phase(self) -> Array:
        """The sine and cosine of 2 pi gait_hz t, where t is the time since the start."""
        angle = 2 * np.pi * self._cycles
        return np.stack([np.sin(angle), np.cos(angle)], axis=1)

    @privileged
    def heights(self) -> Array:
        """Of the base and the feet, above the ground."""
        return np.column_stack([self._base_height, self._clearances])

    @reward(1.0)
    def track_velocity(self) -> Array:
        return near(self._velocity_error, 0.4)

    @reward(0.6)
    def track_yaw_rate(self) -> Array:
        return near(self._yaw_rate_error, 0.5)

    @reward(-100.0)
    def fall(self) -> Array:
        return self.failed()

    @reward(-1.0)
    def vertical_velocity(self) -> Array:
        return squares(self.base_velocity()[:, 2])

    @reward(-0.03)
    def roll_and_pitch_rate(self) -> Array:
        return squares(self.gyro()[:, :2])

    @reward(-2.0)
    def tilt(self) -> Array:
        return squares(self.gravity()[:, :2])

    @reward(-30.0)
    def base_height(self) -> Array:
        return squares(self._base_height - self._height)

    @reward(-0.1)
    def pose(self) -> Array:
        return squares(self.joint_positions())

    @reward(0.3)
    def gait_contact(self) -> Array:
        """The share of feet that are on the ground, or off it, when the gait says."""
        share: Array = ((self._clearances < _TOUCHING) == (self._arcs == 0)).mean(1)
        return share

    @reward(1.0)
    def swing_height(self) -> Array:
        height = self.settings.swing_height
        share: Array = near(self._clearances - height * self._arcs, height / 2).mean(1)
        return share


class Quadruped(Locomotion):
    legs = 4
    defaults: ClassVar = {
        "model": MODELS / "quadruped.xml",
        "stiffness": 35.0,
        "damping": 0.5,
        "randomise": {"base_mass": 1.5, "centre_of_mass": 0.05, "push": 0.5},
    }


class HumanoidWalk(Locomotion):
    legs = 2
    defaults: ClassVar = {
        "model": MODELS / "humanoid.xml",
        "substeps": 3,
        "gait_hz": 1.5,
        "history": 2,
        "averaging_seconds": 0.1,  # a walking pelvis sways, whatever the command
        "forward": (-0.4, 0.8),
        "sideways": (-0.3, 0.3),
        "turning": (-0.6, 0.6),
        "randomise": {"base_mass": 1.5, "centre_of_mass": 0.05, "push": 0.3},
        "rewards": {
            "track_velocity": 6.0,
            "track_yaw_rate": 1.5,
            "swing_height": 2.0,
            "tilt": -5.0,
            "pose": -0.3,
            "fall": -200.0,
        },
    }

    @privileged
    def pace(self) -> Array:
        return self._pace

    @reward(1.0)
    def alive(self) -> Array:
        return np.ones(self.count)

    @reward(-1.0)
    def foot_tilt(self) -> Array:
        return squares(rotations.rotate(self.physics.body_orientations[:, self.feet.bodies], self.feet.up)[..., :2])

    @reward(-50.0)
    def feet_crossing(self) -> Array:
        """The legs do not collide, so this keeps them apart."""
        (one, other), wanted = self.feet.bodies, self.feet.at_home[0, 1] - self.feet.at_home[1, 1]
        positions = self.physics.body_positions
        apart = rotations.unrotate(self.physics.qpos[:, 3:7], positions[:, one] - positions[:, other])[:, 1]
        return squares(np.maximum(0.7 * abs(wanted) - apart * np.sign(wanted), 0))
