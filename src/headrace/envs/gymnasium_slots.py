"""Any Gymnasium environments as a batch of slots."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium as gym
import numpy as np

from headrace.codec import Arrays
from headrace.errors import InputError
from headrace.spaces import Leaf, Spaces
from headrace.step import Endings, Step


class GymnasiumSlots:
    """Steps its environments one after another or, if `threaded`, side by side.

    Threads pay for environments that mostly wait. Each environment lives its whole life on one thread,
    which browsers and renderers insist on.
    """

    def __init__(self, make: Callable[[int], gym.Env[Any, Any]], count: int, threaded: bool = False) -> None:
        self._all = range(count)
        self._threads = [ThreadPoolExecutor(1) for _ in self._all] if threaded else []
        self._envs = self._each(make, self._all)
        self.spaces = Spaces(self._envs[0].observation_space, self._envs[0].action_space)

    def _each(self, work: Callable[[int], Any], slots: Iterable[int]) -> list[Any]:
        if not self._threads:
            return list(map(work, slots))
        return [job.result() for job in [self._threads[slot].submit(work, slot) for slot in slots]]

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return stack(
            self.spaces.observation, self._each(lambda slot: self._envs[slot].reset(seed=seeds[slot])[0], self._all)
        )

    def step(self, actions: Arrays) -> Step:
        envs, nest = self._envs, self.spaces.nest_action
        outcomes = self._each(lambda slot: envs[slot].step(nest(actions, slot)), self._all)
        observations, rewards, terminated, truncated, infos = zip(*outcomes, strict=True)
        observation = stack(self.spaces.observation, observations)
        reward = np.array(rewards, np.float32).reshape(len(outcomes))
        if not (any(terminated) or any(truncated)):
            return Step(observation, reward)

        ended = np.flatnonzero(np.logical_or(terminated, truncated))
        successes = [infos[slot].get("is_success", infos[slot].get("success")) for slot in ended]
        diverged = np.array([_is_true(infos[slot].get("diverged")) for slot in ended])
        for array in reward, *observation.values():
            if array.dtype == np.float32:
                array[ended[diverged]] = 0
        endings = Endings(
            ended,
            np.array(terminated, bool).ravel()[ended],
            {key: array[ended] for key, array in observation.items()},
            np.array([bool(won) for won in successes]) if any(won is not None for won in successes) else None,
            diverged=diverged,
        )
        for key, fresh in stack(self.spaces.observation, self._each(lambda slot: envs[slot].reset()[0], ended)).items():
            observation[key][ended] = fresh
        return Step(observation, reward, endings)

    def close(self) -> None:
        self._each(lambda slot: self._envs[slot].close(), self._all)
        for thread in self._threads:
            thread.shutdown()


def _is_true(flag: object) -> bool:
    return isinstance(flag, bool | np.bool_) and bool(flag)


def stack(leaves: Mapping[str, Leaf], observations: Sequence[Any]) -> Arrays:
    """Nested observations as flat arrays. These are copies: an environment may reuse its own."""
    arrays = {}
    for key, leaf in leaves.items():
        try:
            values = [leaf.pick(observation) for observation in observations] if leaf.path else observations
            arrays[key] = np.array(values, leaf.dtype)
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{key} does not fit its space, which is {leaf}: {error!r}") from None
        if arrays[key].shape[1:] != leaf.shape:
            raise InputError(f"{key} has shape {arrays[key].shape[1:]}, but its space is {leaf}")
    return arrays
