"""A robot task, stepped as a batch of slots."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from headrace.codec import Array, Arrays
from headrace.errors import HeadraceError, InputError
from headrace.robots import randomisation
from headrace.robots.physics import simulate
from headrace.robots.settings import require_known
from headrace.robots.terms import declared
from headrace.spaces import Privileged, Spaces
from headrace.step import Endings, Step

if TYPE_CHECKING:
    from headrace.robots.task import Task

_MAX_SPEED = 1e3  # in m/s or rad/s. Beyond it a simulation has exploded, though its numbers may still be finite.
_MAX_STEPS_ALL_DIVERGED = 20


class RobotSlots:
    """Owns `task`, whose arrays it makes for `count` slots.

    An observation has `policy`, with noise and history, and `critic`, if the task has anything privileged.
    """

    def __init__(self, task: "Task", count: int, threads: int) -> None:
        self._task, self._all, settings, kind = task, np.arange(count), task.settings, type(task)
        task.count, task.physics = count, simulate(task.scene, settings.backend, count, threads)
        randomisation.require_support(settings, task.scene, task.physics)
        if settings.randomise.push and not task.floating:
            raise InputError("randomise.push: only a robot with a floating base can be pushed")
        weights = {name: term.amount for name, term in declared(kind, "reward").items()}
        for name in settings.rewards:
            require_known(name, weights, "reward")
        self._weights = {name: weight for name, weight in (weights | settings.rewards).items() if weight}
        self._observed, self._privileged = declared(kind, "observation"), declared(kind, "privileged")

        self._steps_all_diverged = 0
        self._start(range(count))
        sizes = [self._rows(name).shape[1] for name in self._observed]
        self.layout: list[dict[str, Any]] = [
            {"name": name, "start": int(end - size), "size": size, "description": term.description}
            for (name, term), size, end in zip(self._observed.items(), sizes, np.cumsum(sizes), strict=True)
        ]
        """Of one of the frames of `policy`."""
        noises = np.repeat([term.amount for term in self._observed.values()], sizes) * settings.randomise.noise
        self._noisy = np.flatnonzero(noises)
        self._noises = noises[self._noisy]
        self._frames = np.zeros((count, settings.history, sum(sizes)), np.float32)
        self._terms()  # so that one of the wrong shape is refused now

        boxes: dict[str, Any] = {"policy": gym.spaces.Box(-np.inf, np.inf, (self._frames[0].size,))}
        if self._privileged:
            boxes["critic"] = Privileged(-np.inf, np.inf, self._observation(self._all)["obs/critic"].shape[1:])
        limit = settings.action_limit
        self.spaces = Spaces(gym.spaces.Dict(boxes), gym.spaces.Box(-limit, limit, (len(task.scene.joints),)))

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._start(seeds)
        self._frames[:] = self._frame(self._all)[:, None]
        return self._observation(self._all)

    def step(self, actions: Arrays, restart: bool = True) -> Step:
        """Without `restart`, a slot whose episode ends stays as it is, as Gymnasium expects."""
        task = self._task
        task.previous_action, task.action = task.action, np.array(actions["action"], np.float64)
        task.targets = task.to_targets(np.where(self._delayed, task.previous_action, task.action))
        self._push()
        diverged = self._simulate()
        task.steps += 1
        task.sense()
        terms = self._terms()
        terms[:, diverged] = 0
        if not np.isfinite(rewards := terms.sum(0)).all():
            raise InputError(f"the reward {list(self._weights)[np.isfinite(terms).all(1).argmin()]} is not finite")
        self._totals += terms
        failed = task.failed() & ~diverged
        task.advance()
        self._frames[:, :-1], self._frames[:, -1] = self._frames[:, 1:], self._frame(self._all)
        observation, endings = self._observation(self._all), None
        if (slots := np.flatnonzero(failed | diverged | task.out_of_time())).size:
            endings = self._endings(slots, failed[slots], diverged[slots], observation)
            if restart:
                self._begin(slots)
                self._frames[slots] = self._frame(slots)[:, None]
                for key, fresh in self._observation(slots).items():
                    observation[key][slots] = fresh
        return Step(observation, rewards.astype(np.float32), endings)

    def close(self) -> None:
        self._task.close()

    def _start(self, seeds: Sequence[int]) -> None:
        task, count = self._task, len(self._all)
        task.draws, task.steps = randomisation.Draws(seeds), np.zeros(count, np.int64)
        task.action, task.previous_action, task.targets = np.zeros((3, count, len(task.scene.joints)))
        self._delayed, self._next_push = np.zeros((count, 1), bool), np.zeros(count)
        self._totals = np.zeros((len(self._weights), count))
        task.prepare()
        self._begin(self._all)

    def _begin(self, slots: Array) -> None:
        task = self._task
        if parameters := randomisation.draw_parameters(task.settings, task.scene, task.draws, slots):
            task.physics.set_parameters(slots, parameters)
        task.steps[slots] = task.action[slots] = task.previous_action[slots] = self._totals[:, slots] = 0
        self._delayed[slots] = task.draws.uniform(slots, 0, 1, 1) < task.settings.randomise.delay
        self._plan_push(slots)
        qpos, qvel = task.begin(slots)
        task.physics.set_state(slots, qpos, qvel)
        task.targets[slots] = qpos[:, task.scene.positions]
        task.sense()

    def _plan_push(self, slots: Array) -> None:
        task = self._task
        mean = task.settings.randomise.push_seconds / task.settings.control_seconds
        self._next_push[slots] = task.steps[slots] + task.draws.uniform(slots, mean / 2, 1.5 * mean)

    def _push(self) -> None:
        task, physics = self._task, self._task.physics
        if task.settings.randomise.push and (slots := np.flatnonzero(task.steps >= self._next_push)).size:
            qvel = physics.qvel[slots]
            qvel[:, :2] += task.draws.within(slots, task.settings.randomise.push, 2)
            physics.set_state(slots, physics.qpos[slots], qvel)
            self._plan_push(slots)

    def _simulate(self) -> Array:
        """Returns which slots diverged, having put them at rest, so that no term sees a NaN."""
        task, physics = self._task, self._task.physics
        broken = physics.step(task.targets)
        diverged: Array = broken | ~((np.abs(physics.qvel).max(1) < _MAX_SPEED) & np.isfinite(physics.qpos.sum(1)))
        self._steps_all_diverged = self._steps_all_diverged + 1 if diverged.all() else 0
        if self._steps_all_diverged == _MAX_STEPS_ALL_DIVERGED:
            raise HeadraceError("every simulation diverges at once: raise substeps, or check the gains and inertias")
        if (slots := np.flatnonzero(diverged)).size:
            qpos, qvel = np.tile(task.scene.home, (slots.size, 1)), np.zeros((slots.size, task.scene.model.nv))
            physics.set_state(slots, qpos, qvel)
        return diverged

    def _rows(self, name: str) -> Array:
        values = np.asarray(getattr(self._task, name)())
        if values.shape[:1] != self._all.shape:
            raise InputError(f"the term {name} has shape {values.shape}, but needs a row for each of {self._all.size}")
        return values.reshape(len(values), -1)

    def _terms(self) -> Array:
        """[terms, N], weighted."""
        terms = np.empty(self._totals.shape)
        for row, (name, weight) in zip(terms, self._weights.items(), strict=True):
            if (values := self._rows(name)).shape[1] != 1:
                raise InputError(f"the reward {name} gives {values.shape[1]} numbers for each slot, and not one")
            np.multiply(values[:, 0], weight * self._task.settings.control_seconds, out=row)
        return terms

    def _frame(self, slots: Array) -> Array:
        frame = np.concatenate([self._rows(name) for name in self._observed], axis=1, dtype=np.float32)[slots]
        frame[:, self._noisy] += self._task.draws.within(slots, self._noises, len(self._noises))
        return frame

    def _observation(self, slots: Array) -> Arrays:
        observation = {"obs/policy": self._frames[slots].reshape(len(slots), -1)}
        if self._privileged:
            parts = [self._rows(name) for name in self._privileged]
            observation["obs/critic"] = np.concatenate(parts, axis=1, dtype=np.float32)[slots]
        return observation

    def _endings(self, slots: Array, failed: Array, diverged: Array, observation: Arrays) -> Endings:
        task = self._task
        success, own = task.judge(slots, failed | diverged)
        measures = {f"reward/{name}": totals[slots] for name, totals in zip(self._weights, self._totals, strict=True)}
        return Endings(
            slots,
            terminated=failed,
            observation={key: array[slots] for key, array in observation.items()},
            success=None if success is None else success & ~diverged,
            measures=measures | own,
            diverged=diverged if diverged.any() else None,
        )
