"""Environments, stepped as batches of slots."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

import gymnasium as gym
import numpy as np

from headrace import plugins
from headrace.codec import Arrays
from headrace.envs.gymnasium_slots import GymnasiumSlots
from headrace.errors import HeadraceError, InputError, one_line
from headrace.spaces import Spaces
from headrace.step import Step

if TYPE_CHECKING:
    from headrace.config import Env

T = TypeVar("T")
Factory = Callable[[], gym.Env[Any, Any]]


class Slots(Protocol):
    """Environments that step together, each resetting within the step that ends its episode."""

    spaces: Spaces

    def reset(self, seeds: Sequence[int]) -> Arrays: ...

    def step(self, actions: Arrays) -> Step: ...

    def close(self) -> None: ...


@runtime_checkable
class Batchable(Protocol):
    """A Gymnasium environment that can also step many copies of itself at once."""

    max_episode_steps: int

    def as_slots(self, count: int, threads: int) -> Slots: ...


def make(env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None = None) -> gym.Env[Any, Any]:
    """One environment from a Gymnasium id, `module:Id` or `module:factory`."""
    module, _, name = env_id.rpartition(":")
    factory = module and name.isidentifier() and getattr(plugins.load(module, "env.id"), name, None)
    try:
        if not callable(factory):
            _keep_mujoco_from_littering(env_id)
            return gym.make(env_id, max_episode_steps, disable_env_checker=True, **kwargs)
        env = factory(**kwargs)
    except InputError as error:
        raise InputError(f"{env_id}: {error}") from None
    except Exception as error:
        raise InputError(f"env.id: cannot make {env_id!r}: {one_line(error)}") from error
    if not isinstance(env, gym.Env):
        raise InputError(f"env.id: {env_id} returned {type(env).__name__}, not a gymnasium.Env")
    if isinstance(env, Batchable):
        env.max_episode_steps = max_episode_steps or env.max_episode_steps
        return env
    return gym.wrappers.TimeLimit(env, max_episode_steps) if max_episode_steps else env


def _keep_mujoco_from_littering(env_id: str) -> None:
    """MuJoCo warns about one of Gymnasium's models."""
    if env_id in gym.registry and "gymnasium.envs.mujoco" in str(gym.registry[env_id].entry_point):
        from headrace.envs import mujoco_tuning

        mujoco_tuning.stop_littering()


def factory_of(env: "Env") -> Factory:
    env_id = env.id
    if env_id is None:
        raise InputError("the run has no environment of its own: give one with --env.id")
    return lambda: make(env_id, env.kwargs, env.max_episode_steps)


def slots(factory: Factory, count: int, threads: int = 1) -> Slots:
    """`count` environments, on batched physics with `threads` threads if they have it."""
    env = factory()
    if not isinstance(env, gym.Env):
        raise InputError(f"expected a gymnasium.Env, but got {type(env).__name__}")
    if isinstance(env, Batchable):
        return env.as_slots(count, threads)
    if type(env.unwrapped).__module__.startswith("gymnasium.envs.mujoco."):
        from headrace.envs import mujoco_slots

        if mujoco_slots.supports(env):
            return mujoco_slots.MujocoSlots(env, count, threads)
    return GymnasiumSlots(lambda slot: factory() if slot else env, count)


def blamed(work: Callable[[], T]) -> T:
    """Runs an environment's own code, and turns whatever that raises into one line."""
    try:
        return work()
    except HeadraceError:
        raise
    except (Exception, SystemExit) as error:
        raise HeadraceError(f"the environment raised {one_line(error)}") from error


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def seeds(seed: int, first_slot: int, count: int, evaluation: bool = False) -> list[int]:
    """A seed for each slot. Runs with neighbouring seeds share none, nor do training and evaluation."""
    entropy = ([seed, int(evaluation), slot] for slot in range(first_slot, first_slot + count))
    return [int(np.random.SeedSequence(words).generate_state(1)[0]) >> 1 for words in entropy]
