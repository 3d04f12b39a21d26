"""The buffer's state in Redis: runs the operations of rules.lua, and waits for them to be possible."""

import asyncio
import json
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import resources
from typing import Any

import grpc
import redis as blocking_redis
import redis.asyncio as redis
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import OutOfMemoryError, ResponseError
from redis.exceptions import TimeoutError as RedisTimeoutError

from headrace.errors import InputError
from headrace.rpc import StatusError
from headrace.waiting import together

log = logging.getLogger(__name__)

_RULES = resources.files(__package__).joinpath("rules.lua").read_text()
_AWAY = (RedisConnectionError, RedisTimeoutError)
_REFUSED = (redis.AuthenticationError, ResponseError)
_EXPIRE_SECONDS = 1.0
_COMPLAIN_SECONDS = 10.0
_RECHECK_SECONDS = 5.0  # a bound on the damage if an event is ever missed


class Store:
    """One run's keys. `maintain` must be running for waits to end promptly and leases to lapse."""

    def __init__(self, url: str, namespace: str) -> None:
        self._redis: Any = redis.Redis.from_pool(
            _pool(redis.BlockingConnectionPool, url, max_connections=16, timeout=None)
        )
        self._rules = self._redis.register_script(_RULES)
        self._prefix = _prefix(namespace)
        self._complained = 0.0
        self._listeners: defaultdict[str, set[asyncio.Future[str]]] = defaultdict(set)

    async def apply(self, operation: str, *arguments: str | bytes | float) -> Any:
        with self._statuses():
            return await self._rules([self._prefix], [operation, *arguments])

    async def apply_when_possible(self, event: str, operation: str, *arguments: str | bytes | float) -> Any:
        """Repeats the operation at each such event until it gives a result, or the event carries one."""
        while True:
            with self.listening(event) as heard:
                if result := await self.apply(operation, *arguments) or await self.hear(heard):
                    return result

    @contextmanager
    def listening(self, event: str) -> Iterator[asyncio.Future[str]]:
        """Start listening before you look at the state, so that no change falls in between."""
        heard: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._listeners[event].add(heard)
        try:
            yield heard
        finally:
            self._listeners[event].discard(heard)
            if not self._listeners[event]:
                del self._listeners[event]

    async def hear(self, heard: asyncio.Future[str]) -> str:
        with suppress(TimeoutError):
            async with asyncio.timeout(_RECHECK_SECONDS):
                return await heard
        return ""

    async def take(self, epoch: int, version: int) -> list[tuple[bytes, int, int]]:
        """Waits for the batch of an update, as (block, start, stop) for each of its portions."""
        portions = json.loads(await self.apply_when_possible("items", "take", epoch, version))
        # Outside the script, which would copy each block twice more. The commit acknowledges the entries.
        ids = [entry for entry, _, _ in portions]
        with self._statuses():
            claimed = await self._redis.xclaim(self._prefix + "items", "learner", f"epoch-{epoch}", 0, ids, force=True)
        blocks = {entry.decode(): fields[b"block"] for entry, fields in claimed}
        if len(blocks) != len(ids):
            raise StatusError(grpc.StatusCode.FAILED_PRECONDITION, "another learner has registered")
        return [(blocks[entry], start, stop) for entry, start, stop in portions]

    async def require_usable(self) -> None:
        """Waits for Redis, and refuses one that the rules cannot run on."""
        complained = False
        while True:
            try:
                version = str((await self._redis.info("server"))["redis_version"])
                break
            except _REFUSED as error:
                raise InputError(f"Redis refused what its URL asks for: {error}") from None
            except _AWAY as error:
                if not complained:
                    log.info("waiting for Redis: %s", error)
                complained = True
                await asyncio.sleep(0.05)
        if int(version.partition(".")[0]) < 7:
            raise InputError(f"Redis {version} is too old: Headrace needs Redis or Valkey 7 or later")

    async def require_durable(self) -> None:
        with self._statuses():
            if not (await self._redis.info("persistence"))["aof_enabled"]:
                raise InputError("a real-time run needs a Redis with `appendonly yes` and `appendfsync always`")

    async def maintain(self) -> None:
        await together(self._relay_events(), self._expire_leases())

    async def close(self) -> None:
        await self._redis.aclose()

    async def _relay_events(self) -> None:
        while True:
            with suppress(*_AWAY):
                async with self._redis.pubsub() as events:
                    await events.subscribe(self._prefix + "events")
                    async for message in events.listen():
                        # Anything may have happened before we subscribed.
                        self._wake(message["data"].decode() if message["type"] == "message" else "all")
            await asyncio.sleep(0.1)

    def _wake(self, text: str) -> None:
        event, _, result = text.rpartition("=") if "=" in text else (text, "", "")
        for listeners in self._listeners.values() if event == "all" else [self._listeners.get(event, set())]:
            for heard in listeners:
                if not heard.done():
                    heard.set_result(result)

    async def _expire_leases(self) -> None:
        while True:
            await asyncio.sleep(_EXPIRE_SECONDS)
            with suppress(StatusError):
                await self.apply("expire")

    @contextmanager
    def _statuses(self) -> Iterator[None]:
        try:
            yield
        except (*_AWAY, OutOfMemoryError) as error:
            # Callers retry without a word, so this is the only place that says why the run has stalled.
            if time.monotonic() - self._complained > _COMPLAIN_SECONDS:
                self._complained = time.monotonic()
                log.warning("Redis is not available: %s", error)
            raise StatusError(grpc.StatusCode.UNAVAILABLE, f"Redis is not available: {error}") from None
        except ResponseError as error:
            status, _, reason = str(error).partition(" ")
            if status in grpc.StatusCode.__members__:
                raise StatusError(grpc.StatusCode[status], reason) from None
            raise StatusError(grpc.StatusCode.UNKNOWN, f"Redis failed: {error}") from None


def withdraw_run(url: str, namespace: str) -> str | None:
    """Hides the run from the services until a learner registers it again. If Redis is away, says how."""
    try:
        with blocking_redis.Redis.from_pool(_pool(blocking_redis.ConnectionPool, url, socket_timeout=2)) as client:
            client.hdel(_prefix(namespace) + "run", "config")
    except _REFUSED as error:
        raise InputError(f"Redis refused what its URL asks for: {error}") from None
    except _AWAY as error:
        return str(error)
    return None


def _prefix(namespace: str) -> str:
    return f"headrace:{{{namespace}}}:"


def _pool(kind: Any, url: str, **options: Any) -> Any:
    try:
        return kind.from_url(url, **options)
    except ValueError:
        raise InputError("the Redis URL must start with redis://, rediss:// or unix://") from None
