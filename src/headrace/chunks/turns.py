"""Taking turns at a base policy, which need not be thread-safe, and may be slow."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from headrace import rpc
from headrace.realtime_config import Timing

T = TypeVar("T")


class Turns:
    def __init__(self, timing: Timing) -> None:
        self._thread, self._window = ThreadPoolExecutor(1, "base"), timing.window / timing.rate_hz
        self._newest: dict[str, object] = {}
        self._seconds = self._decided = 0.0

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def decide(self, episode: str, work: Callable[[], T]) -> T:
        """One that a later decision of its episode has overtaken is late already, and would only make that one late."""

        def unless_overtaken() -> T:
            if self._newest.get(episode) is not work:
                raise rpc.unavailable("the base policy is too slow")
            start = time.monotonic()
            try:
                return work()
            finally:
                self._decided = time.monotonic()
                self._seconds = self._decided - start

        self._newest[episode] = work
        try:
            return await self.run(unless_overtaken)
        finally:
            if self._newest.get(episode) is work:
                del self._newest[episode]

    @property
    def spare(self) -> bool:
        """Whether one more call now would make no chunk late: the base is quick, or no robot is moving."""
        return self._seconds < self._window / 3 or time.monotonic() - self._decided > 2 * self._window
