"""The collector's leases: asking for them, keeping them alive, and settling each exactly once."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

from headrace import rpc
from headrace.v1 import buffer_pb2 as pb

if TYPE_CHECKING:
    from headrace.v1.buffer_pb2_grpc import BufferServiceAsyncStub

log = logging.getLogger(__name__)
_RENEW_SECONDS = 1.0
_PACK_SECONDS = 0.001


@dataclass(eq=False)
class Lease:
    ticket: pb.Ticket
    grant: asyncio.Task[pb.AdmitResponse]
    begun: bool = False
    used: bool = False
    """A step came back under it."""
    gone: bool = False
    """The buffer has dropped it, so further steps would be wasted."""


class Leases:
    """All of a collector's unsettled leases. `renew` must be running."""

    def __init__(self, buffer: "BufferServiceAsyncStub") -> None:
        self.buffer = buffer
        self.held: set[Lease] = set()
        self._settling: set[asyncio.Task[Any]] = set()

    @contextmanager
    def producer(self, items: int, stream: str) -> Iterator["Producer"]:
        """One stream's leases. Any that were not put are released on leaving the block."""
        producer = Producer(self, items, stream)
        try:
            yield producer
        finally:
            for lease in list(producer.open):
                producer.release(lease)

    def settle(self, lease: Lease, call: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Makes the call in the background, whatever becomes of the stream, and renews until it is done."""
        task = asyncio.create_task(call)
        self._settling.add(task)
        task.add_done_callback(self._settling.discard)
        task.add_done_callback(lambda _: self.held.discard(lease))
        return task

    async def renew(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            if not self.held:
                continue
            # The buffer may not have heard yet of a lease that is not granted.
            granted = [lease for lease in self.held if lease.grant.done()]
            reply = await rpc.call(self.buffer.Renew, pb.RenewRequest(tickets=[held.ticket for held in self.held]))
            gone = {(ticket.producer, ticket.sequence) for ticket in reply.gone}
            for lease in granted:
                lease.gone = (lease.ticket.producer, lease.ticket.sequence) in gone

    async def flush(self, seconds: float) -> None:
        """Waits for what is still on its way to the buffer."""
        if self._settling and (late := (await asyncio.wait(self._settling, timeout=seconds))[1]):
            log.warning("the buffer did not answer, so %d leases will lapse unsettled", len(late))


class Producer:
    """A series of leases, each of which is put before the next."""

    def __init__(self, leases: Leases, items: int, stream: str) -> None:
        self._leases, self._items, self._stream = leases, items, stream
        self._name, self._sequence = uuid.uuid4().hex, count()
        self._last_put: asyncio.Task[bool] | None = None
        self.open: list[Lease] = []

    def ask(self) -> Lease:
        """The lease to begin next. Joins the line for one, unless that is done already."""
        if self._last_put and self._last_put.done():
            self._last_put.result()  # if that failed, so would every later one
        if not self.open or self.open[-1].begun:
            ticket = pb.Ticket(producer=self._name, sequence=next(self._sequence))
            self.open.append(Lease(ticket, asyncio.create_task(self._admit(ticket))))
            self._leases.held.add(self.open[-1])
        return self.open[-1]

    def put(self, lease: Lease, request: pb.PutRequest, block: Callable[[], bytes]) -> None:
        """Stores the items in the background."""
        before = self._last_put

        async def put() -> bool:
            if before:  # the buffer tells a repeat by its sequence number, so puts go in order
                await before
            if self.open and self.open[0].grant.done():
                await asyncio.sleep(_PACK_SECONDS)  # let the next segment's first action out first
            request.ticket.CopyFrom(lease.ticket)
            request.block = block()
            return (await rpc.call(self._leases.buffer.Put, request)).stored

        self.open.remove(lease)
        self._last_put = self._leases.settle(lease, put())

    async def stored(self) -> bool:
        """Waits for the latest put, and tells whether its items were stored."""
        return self._last_put is not None and await asyncio.shield(self._last_put)

    def release(self, lease: Lease, report: pb.ReleaseRequest | None = None) -> None:
        lease.grant.cancel()
        self.open.remove(lease)
        request = pb.ReleaseRequest(ticket=lease.ticket, unused=not lease.used)
        request.MergeFrom(report or pb.ReleaseRequest())
        self._leases.settle(lease, rpc.call(self._leases.buffer.Release, request))

    async def _admit(self, ticket: pb.Ticket) -> pb.AdmitResponse:
        request = pb.AdmitRequest(ticket=ticket, items=self._items, stream=self._stream)
        return await rpc.call(self._leases.buffer.Admit, request)
