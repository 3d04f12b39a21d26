"""A trained policy, to call from Python."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from headrace import algorithms, checkpoints, trees
from headrace.codec import Arrays
from headrace.config import Config
from headrace.envs.gymnasium_slots import stack
from headrace.errors import InputError
from headrace.models.actions import GREEDY
from headrace.realtime_config import RealtimeConfig
from headrace.run_dir import RunDir
from headrace.spaces import Spaces


class Policy:
    """Maps a raw observation to an action in the environment's own units. The normaliser is inside."""

    def __init__(self, config: Config, spaces: Spaces, weights: Arrays, updates: int, seed: int | None = None) -> None:
        self.config, self.spaces, self.updates = config, spaces, updates
        self._actor = actor = algorithms.build(config, self.spaces).actor
        self.weights = jax.device_put(trees.refill(actor.shapes(), weights))
        self._random = np.random.default_rng(seed)
        self._act = jax.jit(actor.act)

    @classmethod
    def load(cls, config: Config, checkpoint: Path, seed: int | None = None) -> "Policy":
        notes = checkpoints.load_notes(checkpoint)
        assert notes.spaces
        return cls(config, notes.spaces, checkpoints.load_weights(checkpoint), int(notes.progress["updates"]), seed)

    def __call__(self, observation: Any, sample: bool = False) -> Any:
        """The most likely action for one observation, or with `sample` a random one, as in training."""
        return self.spaces.nest_action(self.act(stack(self.spaces.sensed, [observation]), sample), 0)

    def act(self, observations: Arrays, sample: bool = False) -> Arrays:
        """The same for a batch, as flat dicts of arrays: {"obs": [N, ...]} to {"action": [N, ...]}."""
        shape = len(next(iter(observations.values()))), self._actor.noise_width
        noise = self._random.uniform(2**-24, 1 - 2**-24, shape) if sample else np.full(shape, GREEDY)
        samples, _ = self._act(self.weights, observations, noise.astype(np.float32))
        return self._actor.actions.to_env(np.asarray(samples))

    def traceable(self, observations: Arrays) -> Arrays:
        """`act` without `sample`, all in JAX."""
        noise = np.full((len(next(iter(observations.values()))), self._actor.noise_width), GREEDY, np.float32)
        samples, _ = self._act(self.weights, observations, noise)
        return self._actor.actions.to_env(samples, jnp)


def load_policy(run: str | Path, *, best: bool = False, seed: int | None = None) -> Policy:
    """The policy of a run's latest checkpoint, or of its best. `seed` is for sampled actions.

    This imports any network or algorithm that the run's config names, so load only runs that you trust.
    """
    run_dir, checkpoint = RunDir.checkpoint_of(run, best)
    if isinstance(config := run_dir.config(), RealtimeConfig):
        raise InputError("the run is in real time: serve its policy with headrace deploy")
    if not isinstance(config, Config):
        raise InputError("the run trains a language model: export it, and load that folder")
    return Policy.load(config, checkpoint, seed)
