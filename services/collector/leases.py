"""The collector's leases: asking for them, keeping them alive, and settling each exactly once."""

import asyncio
import logging
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from headrace import rpc
from headrace.v1 import buffer_pb2 as pb

if TYPE_CHECKING:
    from headrace.v1.buffer_pb2_grpc import BufferServiceAsyncStub

log = logging.getLogger(__name__)
_RENEW_SECONDS = 1.0


@dataclass(eq=False)
class Lease:
    ticket: pb.Ticket
    granted: bool = False
    gone: bool = False  # the buffer has dropped it, so further steps would be wasted
    putting: bool = False


class Leases:
    """`renew` must be running."""

    def __init__(self, buffer: "BufferServiceAsyncStub") -> None:
        self._buffer = buffer
        self._held: set[Lease] = set()
        self._settling: set[asyncio.Task[Any]] = set()

    @contextmanager
    def hold(self, producer: str, sequence: int) -> Iterator[Lease]:
        """A lease that is yet to be granted. It is released on leaving the block, unless it was put."""
        lease = Lease(pb.Ticket(producer=producer, sequence=sequence))
        self._held.add(lease)
        try:
            yield lease
        finally:
            if not lease.putting:
                self._settle(lease, rpc.call(self._buffer.Release, pb.ReleaseRequest(ticket=lease.ticket)))

    async def admit(self, lease: Lease, items: int, stream: str) -> int:
        """Waits for the grant, and returns the oldest version that may act under it."""
        grant = await rpc.call(self._buffer.Admit, pb.AdmitRequest(ticket=lease.ticket, items=items, stream=stream))
        lease.granted = True
        return grant.version

    def put(self, lease: Lease, request: pb.PutRequest) -> asyncio.Task[pb.PutResponse]:
        """Stores the items in the background, whatever becomes of their stream."""
        lease.putting = True
        request.ticket.CopyFrom(lease.ticket)
        return self._settle(lease, rpc.call(self._buffer.Put, request))

    async def renew(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            if not self._held:
                continue
            # The buffer may not have heard yet of a lease that is not granted.
            granted = [lease for lease in self._held if lease.granted]
            reply = await rpc.call(self._buffer.Renew, pb.RenewRequest(tickets=[held.ticket for held in self._held]))
            gone = {(ticket.producer, ticket.sequence) for ticket in reply.gone}
            for lease in granted:
                lease.gone = (lease.ticket.producer, lease.ticket.sequence) in gone

    async def flush(self, seconds: float) -> None:
        """Waits for what is still on its way to the buffer."""
        if self._settling and (late := (await asyncio.wait(self._settling, timeout=seconds))[1]):
            log.warning("the buffer did not answer, so %d leases will lapse unsettled", len(late))

    def _settle(self, lease: Lease, call: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(call)
        self._settling.add(task)
        task.add_done_callback(self._settling.discard)
        task.add_done_callback(lambda _: self._held.discard(lease))
        return task
