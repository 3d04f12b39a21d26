"""An algorithm that learns from a replay: each update adds its items to that, and trains on a sample of it."""

from collections.abc import Sequence

import jax
import numpy as np

from headrace import segment
from headrace.codec import Array, Arrays
from headrace.config import Config
from headrace.errors import InputError
from headrace.off_policy_config import Replayed
from headrace.replay import Replay
from headrace.services.learner.control_device import ControlDevice
from headrace.services.learner.device import Packed, Portion
from headrace.services.learner.progress import Contents
from headrace.spaces import Spaces

_SLOTS = 2**17  # outside slots get ever higher numbers, so their running returns share this many places


class ReplayDevice(ControlDevice):
    """A batch has what `Replay.sample` gives, for all of the update's gradient steps, and also:

    new/obs...   [B T, ...]   of the items that this update adds, for the normalisers
    new/return   [B T]        the discounted sum of each of their episodes' rewards so far
    learning     [devices]    whether the replay has enough to learn from
    """

    def __init__(self, config: Config, spaces: Spaces, version: int) -> None:
        assert isinstance(config.algorithm, Replayed)
        super().__init__(config, spaces)
        self._settings = settings = config.algorithm
        if settings.sample_size % self._mesh.size:
            raise InputError(
                f"algorithm.sample_size ({settings.sample_size}) must divide among {self._mesh.size} devices"
            )
        self.replay = Replay(config.replay_items, settings.n_step, settings.gamma)
        self._random, self._returns = np.random.default_rng([config.seed, version]), np.zeros(_SLOTS, np.float32)

    def restore(self, blocks: Sequence[bytes]) -> None:
        for block in blocks:
            self.replay.add(block)

    def pack(self, portions: Sequence[Portion]) -> Packed:
        added, settings = [self.replay.add(*portion) for portion in portions], self._settings
        batch = self.replay.sample(settings.gradient_steps * settings.sample_size, self._random)
        for key in self._spaces.observation:
            batch["new/" + key] = np.concatenate([_rows(items[key][:, :-1]) for items in added])
        batch["new/return"] = np.concatenate([self._returns_so_far(items).ravel() for items in added])
        batch["learning"] = np.full(self._mesh.size, self.replay.steps >= settings.start_steps)
        contents = Contents(settings.batch_steps, sum(int(items["ended"].sum()) for items in added))
        oldest = min(int(items["version"].min()) for items in added)
        return Packed(jax.block_until_ready(jax.device_put(batch, self._split)), oldest, contents)

    def _returns_so_far(self, items: Arrays) -> Array:
        places, returns = items["slot"] % _SLOTS, np.empty(items["reward"].shape, np.float32)
        running = self._returns[places]
        for time in range(self._config.segment_steps):
            returns[:, time] = self._settings.gamma * running + items["reward"][:, time]
            running = returns[:, time] * ~items["ended"][:, time]
        self._returns[places] = running
        return returns

    def _example_batch(self) -> Arrays:
        settings, like = self._settings, segment.empty_batch(self._config, self._spaces)
        observed = list(self._spaces.observation)
        sampled = {key: key for key in [*observed, "sample", "reward"]} | {"discount": "reward"}
        sampled |= {"next_" + key: key for key in observed}
        new = {"new/" + key: key for key in observed} | {"new/return": "reward"}
        return {"learning": np.zeros(self._mesh.size, bool)} | {
            name: np.broadcast_to(like[key][0, 0], (rows, *like[key].shape[2:]))
            for names, rows in ((sampled, settings.gradient_steps * settings.sample_size), (new, settings.batch_steps))
            for name, key in names.items()
        }


def _rows(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])
