"""The latest segments in host memory, to sample n-step transitions from."""

import numpy as np

from headrace.codec import Array, Arrays
from headrace.errors import InputError
from headrace.segment import read_portion

_KEPT = "sample", "reward", "terminated", "ended"


class Replay:
    """A ring of items, as `headrace.segment` lays them out.

    Each observation is held once, and a segment has one more for its end. The final observations of episodes are in a
    ring of their own, which grows only as far as short episodes need.
    """

    def __init__(self, items: int, n_step: int, gamma: float) -> None:
        self._capacity, self._n_step, self._gamma = items, n_step, np.float32(gamma)
        self._arrays: Arrays = {}
        self._finals: Arrays = {}
        self._first_final = np.zeros(items, np.int64)  # of each item, counted from the start of the run
        self._items = self._endings = 0  # ever added

    @property
    def steps(self) -> int:
        return min(self._items, self._capacity) * self._arrays["reward"].shape[1] if self._items else 0

    def add(self, block: bytes, start: int = 0, stop: int | None = None) -> Arrays:
        """Takes in those items of the block, and returns them."""
        added, finals = read_portion(block, start, stop)
        if not self._arrays:
            like = {key: added[key] for key in (*finals, *_KEPT)}
            try:
                self._arrays = {key: np.empty((self._capacity, *a.shape[1:]), a.dtype) for key, a in like.items()}
            except MemoryError:
                raise InputError("algorithm.replay_steps: the replay does not fit in this machine's memory") from None
            self._finals = {key: np.empty((1, *array.shape[1:]), array.dtype) for key, array in finals.items()}

        counts = added["ended"].sum(1)
        places = (self._items + np.arange(len(counts))) % self._capacity
        for key, array in self._arrays.items():
            array[places] = added[key]
        self._first_final[places] = self._endings + counts.cumsum() - counts
        self._items += len(counts)
        self._add_finals(finals)
        return added

    def sample(self, rows: int, random: np.random.Generator) -> Arrays:
        """Transitions drawn evenly: `obs...`, `sample`, `reward`, `discount` and `next_obs...`, each [rows, ...].

        The value of a row is reward + discount V(next_obs). It spans n steps, or fewer where its episode or its
        segment ends. The discount is 0 after a termination, but not after a time limit.
        """
        arrays, length = self._arrays, self._arrays["reward"].shape[1]
        item, first = np.divmod(random.integers(self.steps, size=rows), length)
        reward, discount = np.zeros(rows, np.float32), np.ones(rows, np.float32)
        last, going = first - 1, np.ones(rows, bool)
        for _ in range(self._n_step):
            last = last + going
            reward += going * discount * arrays["reward"][item, last]
            discount[going] *= self._gamma
            going &= ~arrays["ended"][item, last] & (last + 1 < length)
        discount[arrays["terminated"][item, last]] = 0

        ending = np.flatnonzero(arrays["ended"][item, last])
        earlier = arrays["ended"][item[ending]] & (np.arange(length) < last[ending, None])
        numbers = self._first_final[item[ending]] + earlier.sum(1)
        batch = {"sample": arrays["sample"][item, first], "reward": reward, "discount": discount}
        for key, finals in self._finals.items():
            batch[key], batch["next_" + key] = arrays[key][item, first], arrays[key][item, last + 1]
            batch["next_" + key][ending] = finals[numbers % len(finals)]
        return batch

    def _add_finals(self, finals: Arrays) -> None:
        oldest = int(self._first_final[self._items % self._capacity]) if self._items > self._capacity else 0
        for key, new in finals.items():
            numbers, ring = self._endings + np.arange(len(new)), self._finals[key]
            if (needed := self._endings + len(new) - oldest) > len(ring):
                larger: Array = np.empty((needed + needed // 4, *ring.shape[1:]), ring.dtype)
                kept = np.arange(oldest, self._endings)
                larger[kept % len(larger)] = ring[kept % len(ring)]
                self._finals[key] = ring = larger
            ring[numbers % len(ring)] = new
        self._endings += len(numbers)
