"""Takes what the executor witnesses to the spool, and from there to the gateway, on threads of its own."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import grpc

from headrace import rpc
from headrace.errors import HeadraceError
from headrace.realtime import spool
from headrace.realtime.clock import Pending
from headrace.realtime.executor import completed
from headrace.realtime.link import Link
from headrace.v1.robot_pb2 import Recording

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.2


class Courier:
    def __init__(self, link: Link, episodes: spool.Spool, paced: bool) -> None:
        self._link, self._spool, self._paced = link, episodes, paced
        self._writer, self._writes = ThreadPoolExecutor(1, "spool"), list[Future[None]]()
        self._changed, self._closed = threading.Condition(), False
        self._refused: set[Path] = set()
        self.refusal = ""
        """Why the latest episode that was refused was."""
        threading.Thread(target=self._deliver, name="courier", daemon=True).start()

    def witness(self, piece: Recording, pending: Pending | None) -> None:
        self._writes.append(self._writer.submit(lambda: self._spool.append(completed(piece, pending))))

    def end_episode(self) -> None:
        """Waits until the episode is on the disk."""
        writes, self._writes = [*self._writes, self._writer.submit(self._spool.end_episode)], []
        try:
            for write in writes:
                write.result()
        except OSError as error:
            raise HeadraceError(f"cannot write to the spool {self._spool.folder}: {error.strerror}") from None
        with self._changed:
            self._changed.notify_all()

    def flush(self, patience: float | None, leaving: Callable[[], bool] = lambda: False) -> int:
        """Waits for the spool to empty, unless the run ends or that makes no progress. Returns how many are left."""
        left, since = 0, time.monotonic()
        with self._changed:
            while (waiting := len(self._waiting())) and not (self._link.ended or leaving()):
                left, since = waiting, since if waiting == left else time.monotonic()
                if patience is not None and time.monotonic() - since >= patience:
                    break
                self._changed.wait(_RETRY_SECONDS)
        return len(self._spool.finished())

    def close(self) -> None:
        self._writer.shutdown()
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _waiting(self) -> list[Path]:
        return [path for path in self._spool.finished() if path not in self._refused]

    def _deliver(self) -> None:
        while True:
            with self._changed:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._closed or self._waiting())
                if self._closed:
                    return
                paths = self._waiting()
            if not all(map(self._store, paths)):
                time.sleep(_RETRY_SECONDS)

    def _store(self, path: Path) -> bool:
        """Returns false if it is worth trying again."""
        try:
            if first := next(pieces := spool.pieces(path), None):
                self._link.store(chain([first], pieces), self._paced)
            path.unlink(missing_ok=True)
        except grpc.RpcError as error:
            if error.code() in rpc.TRANSIENT | {grpc.StatusCode.FAILED_PRECONDITION}:
                return False
            self.refusal = f"an episode was refused, and stays at {path}: {error.details()}"
            log.warning("%s", self.refusal)
            self._refused.add(path)
        except ValueError:  # the link is closed
            return False
        return True
