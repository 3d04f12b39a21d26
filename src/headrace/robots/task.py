"""The contract of a robot task."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from headrace.codec import Array, Arrays
from headrace.robots import rotations, surroundings
from headrace.robots import settings as sections
from headrace.robots.physics import Physics
from headrace.robots.randomisation import Draws
from headrace.robots.scene import Scene
from headrace.robots.slots import RobotSlots
from headrace.robots.terms import observation, privileged, reward

MODELS = Path(__file__).parent / "models"
_DOWN = np.array([0.0, 0.0, -1.0])


class Task(gym.Env[Any, Any]):
    """Subclass this, and name the subclass as `env.id`. Its settings are the run's `env.kwargs`.

    Every method works on all N slots at once, with arrays whose first axis is the slot. The class is also a Gymnasium
    environment of one slot.
    """

    Settings: ClassVar[type[sections.Settings]] = sections.Settings
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings in place of the usual defaults. `model` has none."""
    floating: ClassVar[bool] = False

    # These are set before `prepare`.
    count: int
    physics: Physics
    draws: Draws
    steps: Array  # [N], so far in the episode
    action: Array  # [N, joints]: the latest, or zeros at the start of an episode
    previous_action: Array
    targets: Array  # [N, joints]: what the servos were last given

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        self.settings = sections.read(self.Settings, self.defaults, settings)
        self.scene = Scene(self.settings, self.floating, self.furnish)
        self.home = self.scene.home[self.scene.positions]
        self.max_episode_steps = max(1, round(self.settings.episode_seconds / self.settings.control_seconds))
        self.render_mode = render_mode
        self._renderer: surroundings.Camera | None = None
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 1 / self.settings.control_seconds}
        self._single = RobotSlots(self, 1, 1)
        self.observation_space = self._single.spaces.observation_space
        self.action_space = self._single.spaces.action_space

    # What a task may override, in the order of the calls.

    def furnish(self, spec: Any) -> None:
        """Adds the robot's surroundings to its `mujoco.MjSpec`: by default a floor. `self.scene` is not there yet."""
        surroundings.add_floor(spec)

    def prepare(self) -> None:
        """Makes the task's own arrays, for `self.count` slots. This is called again whenever they are all reseeded."""

    def begin(self, slots: Array) -> tuple[Array, Array]:
        """Starts new episodes in these slots, and returns a qpos and a qvel for each: by default, at rest at home."""
        return np.tile(self.scene.home, (len(slots), 1)), np.zeros((len(slots), self.scene.model.nv))

    def to_targets(self, action: Array) -> Array:
        """The servos' targets [N, joints]. If you change this, say so in `manifest`."""
        targets: Array = self.home + self.settings.action_scale * action
        return targets

    def sense(self) -> None:
        """Works out what several terms need from the physics. It follows each step, and each reset of any slot."""

    def failed(self) -> Array:
        """[N]: whose episodes end here, before their time."""
        return np.zeros(self.count, bool)

    def out_of_time(self) -> Array:
        """[N]: whose episodes are cut short here, through no fault of theirs."""
        return self.steps >= self.max_episode_steps

    def advance(self) -> None:
        """Follows the step's rewards, and precedes its observations: the place to keep count, or to move a goal."""

    def judge(self, slots: Array, failed: Array) -> tuple[Array | None, Arrays]:
        """For episodes that have ended: whether each succeeded, if the task can say, and numbers to log by name."""
        return None, {}

    def manifest(self) -> dict[str, Any]:
        """What a robot needs, to run a policy of this task."""
        scene, settings = self.scene, self.settings
        columns = {"home": self.home, "low": scene.limits[0], "high": scene.limits[1], **scene.servos._asdict()}
        return {
            "control_hz": 1 / settings.control_seconds,
            "joints": [
                {"name": name} | {key: float(row[at]) if np.isfinite(row[at]) else None for key, row in columns.items()}
                for at, name in enumerate(scene.joints)
            ],
            "held_joints": [
                dict(zip(("name", "home", "stiffness", "damping"), (name, *map(float, values)), strict=True))
                for name, values in scene.held.items()
            ],
            "base": scene.model.body(scene.base).name,
            "action_scale": settings.action_scale,
            "target": "home + action_scale * action" if type(self).to_targets is Task.to_targets else None,
            "torque": "clip(stiffness * (target - position) - damping * velocity, -effort, effort)",
            "observation_history": settings.history,
            "observation_layout": self._single.layout,
        }

    # The terms that every task starts with.

    @observation(noise=0.01)
    def joint_positions(self) -> Array:
        """Each joint's position minus its home, in rad or m."""
        offsets: Array = self.physics.qpos[:, self.scene.positions] - self.home
        return offsets

    @observation(noise=0.5)
    def joint_velocities(self) -> Array:
        """In rad/s or m/s."""
        return self.physics.qvel[:, self.scene.velocities]

    @observation()
    def last_action(self) -> Array:
        """The policy's previous output, or zeros at the start."""
        return self.action

    @reward(-0.005)
    def action_rate(self) -> Array:
        return squares(self.action - self.previous_action)

    # As an environment.

    def as_slots(self, count: int, threads: int) -> RobotSlots:
        return RobotSlots(copy.copy(self), count, threads)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return _first_row(self._single.reset([int(self.np_random.integers(2**63)) if seed is None else seed])), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """A diverged simulation ends the episode as a time limit does, and `info["diverged"]` says so."""
        bounded = np.clip(action, -self.settings.action_limit, self.settings.action_limit)
        observed, rewards, endings = self._single.step({"action": bounded[None]}, restart=False)
        if not endings:
            return _first_row(observed), float(rewards[0]), False, False, {}
        info: dict[str, Any] = {name: float(values[0]) for name, values in (endings.measures or {}).items()}
        info |= {} if endings.success is None else {"is_success": bool(endings.success[0])}
        terminated, info["diverged"] = bool(endings.terminated[0]), endings.diverged is not None
        return _first_row(endings.observation), float(rewards[0]), terminated, not terminated, info

    def render(self) -> Any:
        self._renderer = self._renderer or surroundings.Camera(self.scene)
        return self._renderer.shoot(self.physics.qpos[0])

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()


class FloatingTask(Task):
    """For a robot whose base moves freely. qpos[:, :7] and qvel[:, :6] are the base's."""

    floating = True

    def sense(self) -> None:
        upright = self.physics.qpos[:, None, 3:7]
        vectors = np.stack(np.broadcast_arrays(_DOWN, self.physics.qvel[:, :3]), axis=1)
        self._down, self._velocity = rotations.unrotate(upright, vectors).swapaxes(0, 1)

    @observation(noise=0.2)
    def gyro(self) -> Array:
        """The base's angular velocity in its own frame, in rad/s."""
        return self.physics.qvel[:, 3:6]

    @observation(noise=0.05)
    def gravity(self) -> Array:
        """The unit vector of gravity in the base's frame: (0, 0, -1) when upright."""
        down: Array = self._down
        return down

    @privileged
    def base_velocity(self) -> Array:
        """In its own frame."""
        velocity: Array = self._velocity
        return velocity


def squares(values: Array) -> Array:
    """[N]: the sum of each slot's squares."""
    rows = values.reshape(len(values), -1)
    total: Array = np.einsum("ij,ij->i", rows, rows)
    return total


def near(error: Array, width: float) -> Array:
    """exp(-(error / width)^2), which is 1 with no error."""
    closeness: Array = np.exp(-np.square(error / width))
    return closeness


def _first_row(observed: Arrays) -> Arrays:
    return {key.removeprefix("obs/"): array[0] for key, array in observed.items()}
