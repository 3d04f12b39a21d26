"""Child processes that cannot outlive their parent."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from headrace.errors import PREFIX, HeadraceError, InputError

# Leads the children's process group. Its input ends when we do, however that happens.
_GUARD = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"; kill -s KILL 0'
_SECRETS = "HEADRACE_REDIS_URL", "HEADRACE_TOKEN"  # only a child that needs one is given it


@dataclass
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path
    log_start: int

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def failure(self) -> HeadraceError:
        """Why it exited, in its own last words if it left any."""
        status = self.process.returncode
        with self.log.open("rb") as file:
            file.seek(max(self.log_start, self.log.stat().st_size - 2**16))
            lines = file.read().decode(errors="replace").strip().splitlines()
        # JAX puts a notice after the error, in its tracebacks.
        lines = [line for line in lines if line.strip("-") and "JAX_TRACEBACK_FILTERING" not in line]
        said = next((line.removeprefix(PREFIX) for line in reversed(lines) if line.startswith(PREFIX)), None)
        if said and status == InputError.status:
            return InputError(said)
        if status < 0:
            said = f"killed by {signal.Signals(-status).name}"
        return HeadraceError(f"the {self.name} failed: {said or (lines[-1] if lines else status)} (see {self.log})")


class Children:
    """They share a process group with their own children, apart from ours, so Ctrl-C reaches only us."""

    def __init__(self, logs: Path, inherited: Sequence[int] = ()) -> None:
        """The guard holds the `inherited` files open until every child is dead."""
        self._logs = logs
        self.all: list[Child] = []
        # Not under TMPDIR, which may be too long for a socket's path.
        self.sockets = Path(tempfile.mkdtemp(prefix="headrace-", dir="/tmp"))
        """A folder that only this user can enter."""
        command = ["/bin/sh", "-c", _GUARD, "headrace-guard", str(self.sockets)]
        self._guard = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0, pass_fds=inherited)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._guard.communicate()
        for child in self.all:
            child.process.kill()  # in case someone killed the guard
            child.process.wait()

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str] = {}) -> Child:
        self._logs.mkdir(exist_ok=True)
        log = self._logs / f"{name}.log"
        with log.open("ab") as file:
            start = file.tell()
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env={name: value for name, value in os.environ.items() if name not in _SECRETS} | dict(environment),
                process_group=self._guard.pid,
            )
        self.all.append(child := Child(name, process, log, start))
        return child


def stop(children: Iterable[Child], seconds: float) -> None:
    """Asks them to drain, and waits for that at most this long."""
    running, deadline = [child for child in children if child.running], time.monotonic() + seconds
    for child in running:
        child.process.terminate()
    for child in running:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0.0, deadline - time.monotonic()))
