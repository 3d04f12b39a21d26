"""Waiting, in asyncio, for a value to change or for the first of several things."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Latest(Generic[T]):
    """The newest of a series of values. A slow reader skips some, and never holds up the writer."""

    def __init__(self) -> None:
        self.value: T | None = None
        self._changed = asyncio.Event()

    def set(self, value: T | None) -> None:
        self.value = value
        self._changed.set()
        self._changed = asyncio.Event()

    async def get(self, where: Callable[[T], object] = lambda _: True) -> T:
        """Waits until there is a value that passes the test."""
        while self.value is None or not where(self.value):
            await self._changed.wait()
        return self.value

    async def after(self, previous: T | None) -> T:
        """Waits until the value is another object than `previous`."""
        return await self.get(lambda value: value is not previous)


async def first(*rivals: Coroutine[Any, Any, Any]) -> Any:
    """The result or error of whichever finishes first, the earlier one on a tie. Cancels the rest."""
    tasks = [asyncio.ensure_future(rival) for rival in rivals]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)
    return next(task for task in tasks if task in done).result()


async def together(*jobs: Awaitable[Any]) -> None:
    """Runs the jobs to their end. The first error cancels the rest, and is raised as it is."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    """Cancels the tasks and waits for them to clean up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
