"""The Redis of a local run."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from headrace.errors import InputError
from headrace.launcher import children, conda
from headrace.launcher.children import Child, Children
from headrace.run_dir import RunDir

VERSION = "7.2.11"
_ANSWER_SECONDS = 5.0


class RunRedis:
    """The Redis at HEADRACE_REDIS_URL, or else a child that keeps its data in the run's directory."""

    def __init__(self, family: Children, run: RunDir, resumed: bool, sync_always: bool) -> None:
        self._sync_always = sync_always
        self._family, self._run, self._socket = family, run, family.sockets / "redis"
        configured = os.environ.get("HEADRACE_REDIS_URL")
        self.url = configured or f"unix://{self._socket}"
        self._child = None if configured else self._start()
        if configured or resumed:
            self._prepare()

    def stop(self) -> None:
        if self._child and self._child.running:
            _compact(self._socket)
            children.stop([self._child], 5)

    def _start(self) -> Child:
        self._run.redis.mkdir(exist_ok=True)
        return self._family.start("redis", command(self._socket, self._run.redis, self._sync_always))

    def _prepare(self) -> None:
        """Waits for Redis, and withdraws the last launch's config, which a gateway might otherwise act on."""
        from headrace.services.buffer.store import withdraw_run

        deadline, may_retry = time.monotonic() + _ANSWER_SECONDS, True
        while problem := withdraw_run(self.url, self._run.id):
            if self._child is None and time.monotonic() > deadline:
                raise InputError(f"the Redis at HEADRACE_REDIS_URL does not answer: {problem}")
            if self._child and not self._child.running:
                if not may_retry:
                    raise self._child.failure()
                # A checkpoint has all that a resume needs, the ledger too.
                aside = self._run.redis.rename(self._run.path / f"redis-unreadable-{time.time():.0f}")
                print(f"Redis could not read its data, which is now in {aside}", file=sys.stderr)
                self._family.all.remove(self._child)
                self._child, may_retry = self._start(), False
            time.sleep(0.02)


def executable() -> str:
    """A recent server on PATH, or else conda-forge's, which is installed into the user's cache on first use."""
    for path in filter(None, map(shutil.which, ["redis-server", "valkey-server"])):
        version = re.search(r"v=(\d+)", subprocess.run([path, "--version"], capture_output=True, text=True).stdout)
        if version and int(version[1]) >= 7:
            return path
    return str(conda.programs("redis-server", VERSION) / "redis-server")


def command(socket: Path, data: Path, sync_always: bool = False) -> list[str]:
    settings = {
        "port": 0,
        "unixsocket": socket,
        "unixsocketperm": 700,
        "dir": data.absolute(),
        "appendonly": "yes",
        "appendfsync": "always" if sync_always else "everysec",
        "save": "",
        "rdbcompression": "no",
        # Items come and go in large blocks, so the file outgrows the data quickly.
        "auto-aof-rewrite-min-size": "256mb",
    }
    return [executable(), *(word for name, value in settings.items() for word in (f"--{name}", str(value)))]


def _compact(socket: Path) -> None:
    """Shrinks the append-only file to what is still pending, so that a finished run stays small."""
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    with (
        suppress(redis.RedisError),
        redis.Redis(unix_socket_path=str(socket), socket_timeout=2, retry=Retry(NoBackoff(), 0)) as server,
    ):
        server.config_set("hz", 200)  # how soon it notices that the rewrite is done
        with suppress(redis.ResponseError):  # one is under way
            server.bgrewriteaof()
        deadline = time.monotonic() + 5
        while server.info("persistence")["aof_rewrite_in_progress"] and time.monotonic() < deadline:
            time.sleep(0.005)
