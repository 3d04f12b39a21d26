"""Gymnasium's MuJoCo locomotion tasks on `mujoco.batch`, which steps all slots without the GIL.

Each task takes its model and its options from a real Gymnasium environment, and gives the same
episodes from the same seeds and actions.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from mujoco.batch import Batch

from headrace.codec import Array, Arrays
from headrace.envs import mujoco_tuning
from headrace.spaces import Spaces
from headrace.step import Endings, Step

_STOCK_MODELS = Path(gym.__file__).parent / "envs" / "mujoco" / "assets"
_TRANSPARENT_WRAPPERS = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def _within(values: Array, bounds: Sequence[float]) -> Array:
    return (bounds[0] < values) & (values < bounds[1])


def _squares(values: Array) -> Array:
    total: Array = np.square(values).reshape(len(values), -1).sum(axis=1)
    return total


class _HalfCheetah:
    """Run forwards. The other tasks differ from this one in what they override.

    reward = forward weight * velocity + healthy reward - control cost - contact cost
    """

    normal_velocity_noise = True  # otherwise uniform
    hidden_positions = 1
    senses_contacts = False
    lists_contacts = True

    def __init__(self, env: Any, count: int, threads: int) -> None:
        self.env = env
        self.model = env.model
        if self.lists_contacts and count > 1 and Path(env.fullpath).parent == _STOCK_MODELS:
            self.model = mujoco_tuning.with_listed_contacts(env.model, env.fullpath)
        self.batch = batch = Batch(self.model, count, threads, persistent=self.senses_contacts)
        self.qpos, self.qvel = batch.bind("qpos"), batch.bind("qvel")
        self.contacts = np.zeros((count, env.model.nbody, 6))
        self.shown_qpos = self.qpos[:, self.hidden_positions * env._exclude_current_positions_from_observation :]

    def forward_position(self) -> Array:
        return np.array(self.qpos[:, 0])

    def healthy(self) -> Array | None:
        return None

    def contact_cost(self) -> Array | float:
        return 0.0

    def observed(self) -> list[Array]:
        return [self.shown_qpos, self.qvel]


class _Walker2d(_HalfCheetah):
    normal_velocity_noise = False

    def healthy(self) -> Array:
        height, angle = self.qpos[:, 1], self.qpos[:, 2]
        return _within(height, self.env._healthy_z_range) & _within(angle, self.env._healthy_angle_range)

    def observed(self) -> list[Array]:
        return [self.shown_qpos, self.qvel.clip(-10, 10)]


class _Hopper(_Walker2d):
    def healthy(self) -> Array:
        state = np.concatenate([self.qpos[:, 2:], self.qvel], axis=1)
        healthy: Array = super().healthy() & _within(state, self.env._healthy_state_range).all(axis=1)
        return healthy


class _Ant(_HalfCheetah):
    hidden_positions = 2
    senses_contacts = True

    def __init__(self, env: Any, count: int, threads: int) -> None:
        super().__init__(env, count, threads)
        self._torso = self.batch.bind("xpos")[:, env.model.body(env._main_body).id]

    def forward_position(self) -> Array:
        return np.array(self._torso[:, 0])

    def healthy(self) -> Array:
        (low, high), height = self.env._healthy_z_range, self.qpos[:, 2]
        finite = np.isfinite(self.qpos).all(axis=1) & np.isfinite(self.qvel).all(axis=1)
        healthy: Array = finite & (low <= height) & (height <= high)
        return healthy

    def contact_cost(self) -> Array:
        cost: Array = self.env._contact_cost_weight * _squares(self.contacts.clip(*self.env._contact_force_range))
        return cost

    def observed(self) -> list[Array]:
        if not self.env._include_cfrc_ext_in_observation:
            return super().observed()
        return [*super().observed(), self.contacts[:, 1:].clip(*self.env._contact_force_range)]


class _Humanoid(_HalfCheetah):
    normal_velocity_noise = False
    hidden_positions = 2
    senses_contacts = True
    lists_contacts = False  # a list would put them in another order, which changes the rounding

    def __init__(self, env: Any, count: int, threads: int) -> None:
        super().__init__(env, count, threads)
        bind = self.batch.bind
        self._centres = bind("xipos")
        extras = {
            "cinert": bind("cinert")[:, 1:],
            "cvel": bind("cvel")[:, 1:],
            "qfrc_actuator": bind("qfrc_actuator")[:, 6:],
            "cfrc_ext": self.contacts[:, 1:],
        }
        self._extras = [view for name, view in extras.items() if getattr(env, f"_include_{name}_in_observation")]

    def forward_position(self) -> Array:
        masses = self.env.model.body_mass
        position: Array = self._centres[:, :, 0] @ masses / masses.sum()
        return position

    def healthy(self) -> Array:
        return _within(self.qpos[:, 2], self.env._healthy_z_range)

    def contact_cost(self) -> Array:
        cost: Array = (self.env._contact_cost_weight * _squares(self.contacts)).clip(*self.env._contact_cost_range)
        return cost

    def observed(self) -> list[Array]:
        return [*super().observed(), *self._extras]


_TASKS = {
    "gymnasium.envs.mujoco.half_cheetah_v5": _HalfCheetah,
    "gymnasium.envs.mujoco.hopper_v5": _Hopper,
    "gymnasium.envs.mujoco.walker2d_v5": _Walker2d,
    "gymnasium.envs.mujoco.ant_v5": _Ant,
    "gymnasium.envs.mujoco.humanoid_v5": _Humanoid,
}


def _wrappers(env: gym.Env[Any, Any]) -> list[Any]:
    return [env, *_wrappers(env.env)] if isinstance(env, gym.Wrapper) else []


def supports(env: gym.Env[Any, Any]) -> bool:
    """Whether `env` is one of the tasks as Gymnasium ships it. A subclass or a wrapper could change it."""
    plain = all(type(wrapper) in _TRANSPARENT_WRAPPERS for wrapper in _wrappers(env))
    return plain and env.render_mode is None and type(env.unwrapped).__module__ in _TASKS


class MujocoSlots:
    def __init__(self, env: Any, count: int, threads: int) -> None:
        self.spaces = Spaces(env.observation_space, env.action_space)
        self._env = env.unwrapped
        self._task = _TASKS[type(self._env).__module__](self._env, count, threads)
        self._ctrl = self._task.batch.bind("ctrl")
        self._reward_per_metre = self._env._forward_reward_weight / self._env.dt
        limits = [w._max_episode_steps for w in _wrappers(env) if isinstance(w, gym.wrappers.TimeLimit)]
        self._time_limit = min(limits, default=np.inf)
        self._data = mujoco.MjData(self._task.model)
        self._steps = np.zeros(count, np.int64)
        self._generators: list[np.random.Generator] = []

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._generators = [np.random.default_rng(seed) for seed in seeds]
        self._reset(np.arange(len(seeds)))
        mujoco_tuning.stop_profiler()
        return {"obs": self._observe()}

    def step(self, actions: Arrays) -> Step:
        env, task = self._env, self._task
        self._ctrl[:] = actions["action"]
        before = task.forward_position()
        task.batch.step(nstep=env.frame_skip)
        if task.senses_contacts:
            self._sense_contacts()
        reward = (task.forward_position() - before) * self._reward_per_metre
        reward -= env._ctrl_cost_weight * _squares(self._ctrl) + task.contact_cost()
        self._steps += 1
        ended, fallen = self._steps >= self._time_limit, None
        if (healthy := task.healthy()) is not None:
            reward += env._healthy_reward * healthy
            if env._terminate_when_unhealthy:
                fallen = ~healthy
                ended |= fallen
        observation, endings = self._observe(), None
        diverged = mujoco_tuning.diverged(task.batch) | ~np.isfinite(reward + observation.sum(1))
        if (slots := (ended | diverged).nonzero()[0]).size:
            terminated = np.zeros(slots.size, bool) if fallen is None else (fallen & ~diverged)[slots]
            reward[diverged] = observation[diverged] = 0
            endings = Endings(slots, terminated, {"obs": observation[slots]}, diverged=diverged[slots])
            self._reset(slots)
            observation = self._observe()
        return Step({"obs": observation}, reward.astype(np.float32), endings)

    def close(self) -> None:
        self._env.close()

    def _observe(self) -> Array:
        parts = [part.reshape(len(part), -1) for part in self._task.observed()]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def _sense_contacts(self) -> None:
        # A step leaves cfrc_ext unset. A sensor would set it, but at another stage of the integrator
        # than the one at which Gymnasium reads it.
        model, data = self._task.model, self._data
        for slot, contacts in enumerate(self._task.contacts):
            self._task.batch.get_data(slot, data)
            mujoco.mj_rnePostConstraint(model, data)
            contacts[:] = data.cfrc_ext

    def _reset(self, slots: Array) -> None:
        env, task = self._env, self._task
        scale, positions, velocities = env._reset_noise_scale, env.init_qpos, env.init_qvel
        task.batch.reset(slots, stage=mujoco.mjtStage.mjSTAGE_NONE.value)
        for slot in slots.tolist():
            random = self._generators[slot]
            task.qpos[slot] = positions + random.uniform(-scale, scale, positions.size)
            if task.normal_velocity_noise:
                task.qvel[slot] = velocities + scale * random.standard_normal(velocities.size)
            else:
                task.qvel[slot] = velocities + random.uniform(-scale, scale, velocities.size)
        task.batch.forward(slots)
        task.contacts[slots] = self._steps[slots] = 0
