"""A trained policy, to call from Python."""

import secrets
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from headrace import algorithms, checkpoints, trees
from headrace.codec import Arrays
from headrace.config import Config
from headrace.envs.gymnasium_slots import stack
from headrace.run_dir import RunDir


class Policy:
    """Maps a raw observation to an action in the environment's own units. The normaliser is inside."""

    def __init__(self, config: Config, checkpoint: Path, seed: int | None = None) -> None:
        notes = checkpoints.load_notes(checkpoint)
        self.config, self.spaces, self.updates = config, notes.spaces, int(notes.progress["updates"])
        self._actor = actor = algorithms.build(config, self.spaces).actor
        saved = {path: array for path, array in checkpoints.load_state(checkpoint).items() if path.startswith("actor/")}
        self._weights = jax.device_put(trees.refill({"actor": actor.shapes()}, saved)["actor"])
        self._random = np.random.default_rng(secrets.randbits(64) if seed is None else seed)

        def act(weights: Any, observation: dict[str, jax.Array], seed: jax.Array, greedy: jax.Array) -> jax.Array:
            rows = len(next(iter(observation.values())))
            return actor.act(
                weights, observation, jax.random.split(jax.random.key(seed), rows), jnp.full(rows, greedy)
            )[0]

        self._act = jax.jit(act)

    def __call__(self, observation: Any, sample: bool = False) -> Any:
        """The most likely action for one observation, or with `sample` a random one, as in training."""
        return self.spaces.nest_action(self.act(stack(self.spaces, [observation]), sample), 0)

    def act(self, observations: Arrays, sample: bool = False) -> Arrays:
        """The same for a batch, as flat dicts of arrays: {"obs": [N, ...]} to {"action": [N, ...]}."""
        seed = self._random.integers(2**32, dtype=np.uint32)
        return self._actor.to_env(np.asarray(self._act(self._weights, observations, seed, not sample)))


def load_policy(run: str | Path, *, best: bool = False, seed: int | None = None) -> Policy:
    """The policy of a run's latest checkpoint, or of its best. `seed` is for sampled actions.

    This imports any network or algorithm that the run's config names, so load only runs that you trust.
    """
    run_dir, checkpoint = RunDir.checkpoint_of(run, best)
    return Policy(run_dir.config(), checkpoint, seed)
