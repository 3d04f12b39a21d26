"""The Redis of a local run."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from headrace.launcher import conda

VERSION = "7.2.11"


def executable() -> str:
    """A server on PATH, or else conda-forge's, which is installed into the user's cache on first use."""
    return (
        shutil.which("redis-server")
        or shutil.which("valkey-server")
        or str(conda.programs("redis-server", VERSION) / "redis-server")
    )


def command(socket: Path, data: Path) -> list[str]:
    settings = {
        "port": 0,
        "unixsocket": socket,
        "unixsocketperm": 700,
        "dir": data.absolute(),
        "appendonly": "yes",
        "appendfsync": "everysec",
        "save": "",
        "rdbcompression": "no",
        # Items come and go in large blocks, so the file outgrows the data quickly.
        "auto-aof-rewrite-min-size": "256mb",
    }
    return [executable(), *(word for name, value in settings.items() for word in (f"--{name}", str(value)))]


def compact(socket: Path) -> None:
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
