"""Calls code that may raise anything, or never return."""

import asyncio
import ctypes
import inspect
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

GRACE_SECONDS = 0.5
"""How long a cancelled call gets to finish, so that `close` seldom overlaps a step."""


class Fault(Exception):
    """Costs an episode. `cause` is the same each time, and `__cause__` is what was raised, if anything."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(cause)
        self.cause, self.detail = cause, detail


def inline(function: F) -> F:
    """Marks a plain function as quick and sure to return, so that it runs on the event loop and not on a thread."""
    function.runs_inline = True  # type: ignore[attr-defined]
    return function


def is_inline(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    return hasattr(function.__init__ if inspect.isclass(function) else function, "runs_inline")


async def call(what: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of a plain or async function. Whatever it raises becomes a `Fault` that names it as `what`."""
    try:
        if is_inline(function) or inspect.iscoroutinefunction(function):
            result = function(*arguments)
        else:
            result = await on_thread(partial(function, *arguments))
        return await result if hasattr(result, "__await__") else result
    except (Fault, GeneratorExit):
        raise
    except BaseException as error:
        if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
            raise
        raise Fault(f"{what} raised {type(error).__name__}") from error


async def on_thread(job: Callable[[], Any]) -> Any:
    """Runs the job on a thread of its own, so that it never queues behind one that hangs."""
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _Worker()
    finished = asyncio.get_running_loop().create_future()
    worker.jobs.put((job, finished))
    try:
        result, error = await finished
    except asyncio.CancelledError:
        await worker.abandon()
        raise
    _idle.append(worker)
    if error is not None:
        raise error
    return result


class _Abandoned(BaseException):
    """Raised inside a call that nobody waits for any more."""


class _Worker(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="user code", daemon=True)
        self.jobs: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self.start()

    def run(self) -> None:
        with suppress(_Abandoned):
            while (work := self.jobs.get()) is not None:
                _do(*work)
                del work  # or an idle thread would keep an environment alive

    async def abandon(self) -> None:
        """Waits a moment for the job, then interrupts it: a loop left running would hold the GIL for good."""
        free = asyncio.get_running_loop().create_future()
        self.jobs.put((lambda: None, free))
        try:
            await asyncio.wait([free], timeout=GRACE_SECONDS)
        finally:
            if free.done():
                _idle.append(self)
            else:
                thread = ctypes.c_ulong(self.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Abandoned))
                self.jobs.put(None)


def _do(job: Callable[[], Any], finished: asyncio.Future[Any]) -> None:
    outcome: tuple[Any, BaseException | None]
    try:
        outcome = job(), None
    except BaseException as error:
        outcome = None, error
    with suppress(RuntimeError):  # the loop has closed
        finished.get_loop().call_soon_threadsafe(_deliver, finished, outcome)


def _deliver(finished: asyncio.Future[Any], outcome: Any) -> None:
    if not finished.cancelled():
        finished.set_result(outcome)


_idle: list[_Worker] = []
os.register_at_fork(after_in_child=_idle.clear)
