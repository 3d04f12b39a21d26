"""The block of control items: written by the collector, read by the learner.

A block holds one segment of T steps for each of a stream's W slots:

    obs...                  [W, T + 1, ...]   after an episode ends, the first of the next one
    final/obs...            [E, ...]          the last observation of each episode that ended, by slot, then step
    sample                  [W, T, A]         the action as the policy drew it, before clipping and scaling
    log_prob, version       [W, T]            of the policy that drew it
    reward, terminated, ended   [W, T]
    slot                    [W]

A step in which a simulation diverged is never in a block: see `_replace`.
"""

from collections.abc import Sequence

import numpy as np

from headrace import codec
from headrace.codec import Array, Arrays
from headrace.config import Config
from headrace.errors import InputError
from headrace.spaces import Spaces
from headrace.step import Step

MAX_BATCH_BYTES = 500 * 10**6  # so that any block fits in one Redis value
_FINAL = "final/"


def require_fit(config: Config, spaces: Spaces) -> None:
    """Refuses a run whose batches would be too large to store."""
    action_bytes = 4 * sum(leaf.low.size for leaf in spaces.action.values())
    steps = config.algorithm.batch_steps + config.batch_items
    # In the worst case each step ends an episode, and so brings a final observation too.
    size = steps * (2 * spaces.observation_bytes + action_bytes + 32)
    if size > MAX_BATCH_BYTES:
        raise InputError(
            f"a batch could take {size / 1e6:,.0f} MB, and the limit is {MAX_BATCH_BYTES / 1e6:.0f} MB: "
            "lower algorithm.batch_steps, or shrink the observations"
        )


class Recorder:
    """Collects one segment of a stream."""

    def __init__(self, observation: Arrays, first_slot: int) -> None:
        self._first, self._first_slot = observation, first_slot
        self._steps: list[Step] = []
        self._samples: list[Array] = []
        self._log_probs: list[Array] = []
        self.versions: list[int] = []

    def add(self, sample: Array, log_prob: Array, version: int, step: Step) -> None:
        self._samples.append(sample)
        self._log_probs.append(log_prob)
        self.versions.append(version)
        self._steps.append(step)

    @property
    def usable(self) -> bool:
        """Unless every step of every slot diverged."""
        return not all(
            step.endings and step.endings.diverged is not None and step.endings.diverged.sum() == len(step.reward)
            for step in self._steps
        )

    def block(self) -> bytes:
        steps = self._steps
        reward = _by_slot([step.reward for step in steps])
        ended, terminated, diverged = np.zeros((3, *reward.shape), bool)
        arrays = {
            "sample": _by_slot(self._samples),
            "log_prob": _by_slot(self._log_probs),
            "version": np.broadcast_to(np.array(self.versions, np.uint32), reward.shape),
            "reward": reward,
            "terminated": terminated,
            "ended": ended,
            "slot": self._first_slot + np.arange(len(reward)),
        }
        endings = {time: step.endings for time, step in enumerate(steps) if step.endings}
        for time, ending in endings.items():
            ended[ending.slots, time] = True
            terminated[ending.slots, time] = ending.terminated
            diverged[ending.slots, time] = False if ending.diverged is None else ending.diverged
        order = np.argsort(np.nonzero(ended.T)[1], kind="stable")
        for key, first in self._first.items():
            arrays[key] = _by_slot([first, *(step.observation[key] for step in steps)])
            finals = [first[:0], *(ending.observation[key] for ending in endings.values())]
            arrays[_FINAL + key] = np.concatenate(finals)[order]
        return codec.dumps(_replace(arrays, diverged) if diverged.any() else arrays)


def _replace(block: Arrays, void: Array) -> Arrays:
    """The block, with a copy of one of its sound steps in the place of each `void` one.

    The copy stands as an episode of one step, and the episode before it is cut short. So every row is a true
    transition, the shapes stay as they are, and no algorithm needs a mask.
    """
    sound = np.flatnonzero(~void)
    donors = np.unravel_index(sound[np.linspace(0, len(sound) - 1, void.sum()).astype(int)], void.shape)
    finals = {key.removeprefix(_FINAL): array for key, array in block.items() if key.startswith(_FINAL)}
    rows = _with_following({key: block[key].copy() for key in block if not key.startswith(_FINAL)}, finals)
    for key, array in rows.items():
        if key not in ("slot", "ended"):
            array[void] = array[donors]
    rows["ended"][:, :-1] |= void[:, 1:]
    for key in finals:
        rows[_FINAL + key] = rows.pop("next_" + key)[rows["ended"]]
        rows[key] = np.concatenate([rows[key], block[key][:, -1:]], axis=1)
    return rows


def _by_slot(steps: list[Array]) -> Array:
    return np.array(steps).swapaxes(0, 1)


def read_batch(portions: Sequence[tuple[bytes, int, int]]) -> Arrays:
    """The items `start:stop` of each block as one batch, sorted by slot.

    Every array but `slot` is [B, T, ...]. Each `obs...` has a `next_obs...`, which at the end of an
    episode is that episode's final observation.
    """
    parts = [_with_following(*read_portion(*portion)) for portion in portions]
    # A block's slots are consecutive, so sorting the parts sorts the items.
    parts.sort(key=lambda part: part["slot"][0])
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def read_portion(block: bytes, start: int, stop: int | None) -> tuple[Arrays, Arrays]:
    """The items `start:stop` of a block, and the final observations of the episodes that ended in them."""
    arrays = codec.loads(block)
    items = {key: array[start:stop] for key, array in arrays.items() if not key.startswith(_FINAL)}
    skipped = arrays["ended"][:start].sum()
    ours = slice(skipped, skipped + items["ended"].sum())
    return items, {key.removeprefix(_FINAL): array[ours] for key, array in arrays.items() if key.startswith(_FINAL)}


def _with_following(items: Arrays, finals: Arrays) -> Arrays:
    for key, final in finals.items():
        following = items[key][:, 1:].copy()
        following[items["ended"]] = final
        items[key], items["next_" + key] = items[key][:, :-1], following
    return items


def empty_batch(config: Config, spaces: Spaces) -> Arrays:
    """A batch of the right shapes and types, made as real ones are, to compile against."""
    observation = spaces.empty_observation(1)
    sample = np.zeros((1, sum(leaf.low.size for leaf in spaces.action.values())), np.float32)
    recorder, zero = Recorder(observation, 0), np.zeros(1, np.float32)
    recorder.add(sample, zero, 0, Step(observation, zero))
    leading = (config.batch_items, config.segment_steps)
    return {
        key: np.broadcast_to(array, leading[: array.ndim] + array.shape[2:])
        for key, array in read_batch([(recorder.block(), 0, 1)]).items()
    }
