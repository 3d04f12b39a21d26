"""The calling side of gRPC: channels, retries and statuses."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc

from headrace.errors import HeadraceError, InputError

T = TypeVar("T")
log = logging.getLogger(__name__)

RETRY_SECONDS = 0.05
OUTSIDE_MESSAGE_BYTES = 64 * 2**20
INSIDE_MESSAGE_BYTES = 2**31 - 1
# A dying peer shows as UNAVAILABLE to a read, but can show as either of the others to a write.
TRANSIENT = frozenset({grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL, grpc.StatusCode.CANCELLED})
CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", INSIDE_MESSAGE_BYTES),
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Notices a peer that vanished without closing its connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # We retry whole calls ourselves. gRPC would keep a copy of each stream's messages to do it.
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
]


class StatusError(HeadraceError):
    """A call that failed, or is to fail, with this gRPC status."""

    def __init__(self, code: grpc.StatusCode, details: str | None) -> None:
        super().__init__(details or code.name)
        self.code = code


def unavailable(details: str) -> StatusError:
    """For a failure that may pass, so that the caller tries again."""
    return StatusError(grpc.StatusCode.UNAVAILABLE, details)


def as_input_error(error: StatusError) -> HeadraceError:
    """An `InputError`, if the call was refused for what the user gave."""
    return InputError(str(error)) if error.code == grpc.StatusCode.INVALID_ARGUMENT else error


def channel(target: str) -> grpc.aio.Channel:
    """Connects when first used, spreads calls over the target's addresses, and reconnects quickly."""
    return grpc.aio.insecure_channel(target, CHANNEL_OPTIONS)


def credentials(token: str | None) -> list[tuple[str, str]]:
    """The metadata of a call to a gateway."""
    token = secret(token or os.environ.get("HEADRACE_TOKEN"), "the token")
    return [("authorization", f"Bearer {token}")] if token else []


def secret(value: str | None, name: str) -> str | None:
    """Fit for a header, without the newline of the file that it came from. A library's own error would quote it."""
    if not ((value := (value or "").strip()).isascii() and value.isprintable()):
        raise InputError(f"{name} must be printable ASCII")
    return value or None


async def connected(channel: grpc.aio.Channel, patience: float | None) -> None:
    """Waits this many seconds at most for the channel's peer."""
    try:
        await asyncio.wait_for(channel.channel_ready(), patience)
    except TimeoutError:
        raise StatusError(grpc.StatusCode.UNAVAILABLE, f"no answer for {patience:g} s") from None


async def retrying(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeats `attempt` for as long as its peer is away. Any other failure is a `StatusError`."""
    while True:
        try:
            return await attempt()
        except grpc.aio.AioRpcError as error:
            if error.code() not in TRANSIENT:
                raise StatusError(error.code(), error.details()) from None
            log.debug("will retry: %s", error.details())
        await asyncio.sleep(RETRY_SECONDS)


async def call(method: "grpc.aio.UnaryUnaryMultiCallable[Any, T]", request: object) -> T:
    """One call that is safe to repeat. Waits for its peer, however long."""
    return await retrying(lambda: method(request, wait_for_ready=True))
