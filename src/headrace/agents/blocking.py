"""Interrupts async user code that blocks the event loop, which no timeout can otherwise do."""

import asyncio
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from headrace.agents.user_code import call

_CHECKS = 5


class BlockedTheEventLoop(BaseException):
    """An async function made a blocking call. Await it, or make the function a plain one."""


@contextmanager
def interrupting(seconds: float) -> Iterator[None]:
    """Raises inside any call of user code that holds the running loop this long. That needs the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    loop, thread, over = asyncio.get_running_loop(), threading.get_ident(), threading.Event()
    suspect: FrameType | None = None

    def interrupt(_: int, frame: FrameType | None) -> None:
        if suspect and _user_call(frame) is suspect:
            raise BlockedTheEventLoop(BlockedTheEventLoop.__doc__)

    def watch() -> None:
        nonlocal suspect
        turned, since = threading.Event(), time.monotonic()
        while not over.wait(seconds / _CHECKS):
            running = _user_call(sys._current_frames().get(thread))
            if turned.is_set() or running is not suspect:
                suspect, since = running, time.monotonic()
                turned.clear()
                loop.call_soon_threadsafe(turned.set)
            elif running and time.monotonic() - since >= seconds:
                signal.pthread_kill(thread, signal.SIGUSR1)

    before, watcher = signal.signal(signal.SIGUSR1, interrupt), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
        signal.signal(signal.SIGUSR1, before)


def _user_call(frame: FrameType | None) -> FrameType | None:
    while frame and frame.f_code is not call.__code__:
        frame = frame.f_back
    return frame
