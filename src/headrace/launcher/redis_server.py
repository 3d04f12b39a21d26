"""The Redis of a local run."""

import fcntl
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from headrace.cache import cache_dir
from headrace.errors import HeadraceError, one_line

VERSION = "7.2.11"


def executable() -> str:
    """A server on PATH, or else conda-forge's, which is installed into the user's cache on first use."""
    return shutil.which("redis-server") or shutil.which("valkey-server") or str(_installed())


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


def _installed() -> Path:
    prefix = cache_dir() / f"redis-{VERSION}"
    complete = prefix / "complete"
    if not complete.exists():
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with (prefix.parent / "redis.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                print(
                    f"No redis-server on PATH: installing Redis {VERSION} from conda-forge into {prefix}",
                    file=sys.stderr,
                )
                shutil.rmtree(prefix, ignore_errors=True)
                install(f"redis-server=={VERSION}", prefix)
                complete.touch()
    return prefix / "bin" / "redis-server"


def install(package: str, prefix: Path) -> None:
    """Installs a program from conda-forge, without root."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    import rattler

    async def fetch() -> None:
        records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=False)

    try:
        with ThreadPoolExecutor(1) as thread:  # the caller may have an event loop of its own
            thread.submit(asyncio.run, fetch()).result()
    except Exception as error:
        raise HeadraceError(f"could not install {package} ({one_line(error)}): put it on PATH yourself") from None
