"""Turns a hosted environment's failures, hangs included, into an error that names them."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar
from weakref import WeakSet

from headrace import envs
from headrace.codec import Arrays
from headrace.envs import Slots
from headrace.errors import HeadraceError, InputError
from headrace.spaces import conform
from headrace.step import Step

T = TypeVar("T")
log = logging.getLogger(__name__)


class Watchdog:
    """A hung environment may hold the event loop, so a thread watches, and `die` must end the process."""

    def __init__(self, die: Callable[[str], object]) -> None:
        self._die, self._lock = die, threading.Lock()
        self._guarded: WeakSet[Guarded] = WeakSet()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def guard(self, make: Callable[[], Slots], count: int, timeout: float) -> "Guarded":
        """Makes `count` slots. A step may take `timeout` seconds, and making or resetting them that long for each."""
        guarded = Guarded(count, timeout)
        with self._lock:
            self._guarded.add(guarded)
        guarded.open(make)
        return guarded

    def _watch(self) -> None:
        while True:
            time.sleep(0.5)
            with self._lock:
                late = [slots for slots in self._guarded if time.monotonic() > slots.deadline]
            for slots in late:
                self._die(f"the environment took longer than env.step_timeout ({slots.timeout:g} s) to {slots.doing}")


class Guarded:
    def __init__(self, count: int, timeout: float) -> None:
        self._count, self.timeout = count, timeout
        self.deadline, self.doing = math.inf, ""

    def open(self, make: Callable[[], Slots]) -> None:
        self.slots = self._run("be made", self._count, make)
        self.spaces = self.slots.spaces

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return conform(self.spaces.observation, self._run("reset", self._count, lambda: self.slots.reset(seeds)))

    def step(self, actions: Arrays) -> Step:
        return self._run("step", 1, lambda: self.slots.step(actions))

    def close(self) -> None:
        self.slots.close()

    def _run(self, doing: str, timeouts: int, work: Callable[[], T]) -> T:
        self.doing, self.deadline = doing, time.monotonic() + timeouts * self.timeout
        try:
            return envs.blamed(work)
        except HeadraceError as error:
            if not isinstance(error, InputError):
                log.error("the environment raised", exc_info=error.__cause__)
            raise
        finally:
            self.deadline = math.inf
