"""The serving side of gRPC, and the life of a service's process."""

import asyncio
import ctypes
import gc
import hmac
import ipaddress
import logging
import os
import platform
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from headrace import rpc
from headrace.errors import InputError
from headrace.waiting import first

log = logging.getLogger(__name__)

DRAIN_SECONDS = 10.0  # leaves room within the 15 s that a preempted machine gets
_TIDY_SECONDS = 60.0
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


def run(main: Callable[[asyncio.Event], Coroutine[Any, Any, None]]) -> None:
    """Runs a service. SIGTERM and SIGINT set the event, which asks it to drain and return."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if (level := os.environ.get("HEADRACE_LOG", "INFO").upper()) not in logging.getLevelNamesMapping():
        raise InputError("HEADRACE_LOG must be debug, info, warning or error")
    logging.getLogger("headrace").setLevel(level)

    keep_freed_memory()

    async def with_signals() -> None:
        draining = asyncio.Event()
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, draining.set)
        await first(main(draining), _tidy_memory())

    # Not `uvloop.run`, which would then wait for any thread that is still compiling or updating.
    uvloop.new_event_loop().run_until_complete(with_signals())


def keep_freed_memory() -> None:
    """By default glibc returns each block's memory to the system, and every page of the next one faults."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-2, 2**26)  # M_TOP_PAD, which is what keeps the heaps of other threads


async def _tidy_memory() -> None:
    """Now and then, gives back what piles up because we collect rarely and keep freed memory."""
    while True:
        await asyncio.sleep(_TIDY_SECONDS)
        gc.collect()
        if not gc.get_freeze_count():
            gc.freeze()  # what start-up made is there for good, so later collections need not look at it
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


def is_private(address: str) -> bool:
    """Whether only this machine can reach the address."""
    host = address.rpartition(":")[0].strip("[]")
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost" or address.startswith("unix:")


def require_token(address: str, token: str | None, server: str) -> None:
    if token is None and not is_private(address):
        raise InputError(f"{server} on {address} is open to other machines, so it needs a token: set HEADRACE_TOKEN")


def authorised(token: str | None, header: str, scheme: str = "Bearer") -> bool:
    return token is None or hmac.compare_digest(header.encode(errors="replace"), f"{scheme} {token}".encode())


def authenticate(context: Context, token: str | None) -> None:
    given = next((value for key, value in context.invocation_metadata() or () if key == "authorization"), "")
    if not authorised(token, str(given)):
        raise rpc.StatusError(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong: set HEADRACE_TOKEN")


@asynccontextmanager
async def listening(
    address: str,
    services: Mapping[str, Callable[[grpc.aio.Server], None]],
    max_message_bytes: int = rpc.INSIDE_MESSAGE_BYTES,
) -> AsyncIterator[None]:
    """Serves, with health and reflection, while inside the block. `services` add themselves, and are by name.

    On leaving, new calls are refused and open ones get `DRAIN_SECONDS` to finish.
    """
    options = {
        "grpc.max_receive_message_length": max_message_bytes,
        "grpc.so_reuseport": 0,  # or two runs could share a port without a word
        "grpc.keepalive_time_ms": 10_000,
        "grpc.http2.min_ping_interval_without_data_ms": 5_000,
        "grpc.http2.max_pings_without_data": 0,
    }
    server = grpc.aio.server(options=list(options.items()))
    names = [f"headrace.v1.{name}" for name in services]
    for add_servicer in services.values():
        add_servicer(server)
    status: Any = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise InputError(f"cannot listen on {address}: it is in use, or is not HOST:PORT or unix:PATH") from None
    for name in names:
        await status.set(name, health_pb2.HealthCheckResponse.SERVING)
    await server.start()
    log.info("serving %s on %s", " and ".join(services), address)
    grace = 0.0
    try:
        yield
        grace = DRAIN_SECONDS
    finally:
        await status.enter_graceful_shutdown()
        await server.stop(grace)


@asynccontextmanager
async def statuses(context: Context) -> AsyncIterator[None]:
    """Ends the call with the status that an error inside the block stands for."""
    try:
        yield
    except rpc.StatusError as error:
        await context.abort(error.code, _clipped(error))
    except InputError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, _clipped(error))


def _clipped(error: Exception) -> str:
    # A status travels in a header, whose size is limited, and may quote what a client sent.
    return str(error)[:600]


async def until_draining(draining: asyncio.Event) -> None:
    """Race this against a wait that may be long, to send the caller to another replica."""
    await draining.wait()
    raise rpc.StatusError(grpc.StatusCode.UNAVAILABLE, "this replica is shutting down")
