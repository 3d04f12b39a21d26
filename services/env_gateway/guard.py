"""Turns a hosted environment's failures, hangs included, into an error that names them."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

from headrace.codec import Arrays
from headrace.envs import Slots
from headrace.errors import HeadraceError, one_line
from headrace.spaces import conform
from headrace.step import Step

log = logging.getLogger(__name__)


class Watchdog:
    """A hung environment may hold the event loop, so a thread watches, and `die` must end the process."""

    def __init__(self, die: Callable[[str], object]) -> None:
        self._die, self._lock = die, threading.Lock()
        self._guarded: WeakSet[Guarded] = WeakSet()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def guard(self, make: Callable[[], Slots], timeout: float) -> "Guarded":
        guarded = Guarded(make, timeout)
        with self._lock:
            self._guarded.add(guarded)
        return guarded

    def _watch(self) -> None:
        while True:
            time.sleep(0.5)
            with self._lock:
                late = [slots.timeout for slots in self._guarded if time.monotonic() > slots.deadline]
            if late:
                self._die(f"the environment took longer than env.step_timeout ({late[0]:g} s) over one step")


class Guarded:
    def __init__(self, make: Callable[[], Slots], timeout: float) -> None:
        self.timeout, self.deadline = timeout, float("inf")
        self.slots: Slots = self._run(make)
        self.spaces = self.slots.spaces

    def reset(self, seeds: Sequence[int]) -> Arrays:
        observation: Arrays = self._run(lambda: conform(self.spaces.observation, self.slots.reset(seeds)))
        return observation

    def step(self, actions: Arrays) -> Step:
        step: Step = self._run(lambda: self.slots.step(actions))
        return step

    def close(self) -> None:
        self.slots.close()

    def _run(self, work: Callable[[], Any]) -> Any:
        self.deadline = time.monotonic() + self.timeout
        try:
            return work()
        except HeadraceError:
            raise
        except Exception as error:
            log.exception("the environment raised")
            raise HeadraceError(f"the environment raised {one_line(error)}") from None
        finally:
            self.deadline = float("inf")
