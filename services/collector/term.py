"""What a collector's streams share, whatever the workload."""

import asyncio
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from headrace.services.collector.leases import Lease
from headrace.v1.buffer_pb2 import AdmitResponse
from headrace.waiting import Latest

STREAM_SECONDS = 60.0
"""An open stream never moves, so each is asked to reconnect this often, for new collectors to get a share."""


class Dismissed(Exception):
    """This collector is done with the stream."""


class Policy(NamedTuple):
    version: int
    weights: Any


class Inference(Protocol):
    """An engine: for tensors, or for tokens."""

    def load(self, version: int, weights: bytes) -> Policy:
        """Copies serialised weights to the device."""


C = TypeVar("C")
E = TypeVar("E", bound=Inference)


@dataclass
class Term(Generic[C, E]):
    """It lasts for as long as the run goes on with one config."""

    config: C
    engine: E
    newest: Latest[Policy] = field(default_factory=Latest)
    over: bool = False
    """Streams stop at their next step."""
    closing: asyncio.Event = field(default_factory=asyncio.Event)
    """Streams stop once their items are complete."""

    async def granted(self, lease: Lease) -> AdmitResponse:
        """Waits for the lease, and for weights that may act under it."""
        grant = await asyncio.shield(lease.grant)
        await self.hold(grant.version)
        return grant

    async def hold(self, version: int) -> None:
        await self.newest.get(lambda policy: policy.version >= version)


class Workload(Protocol):
    """Turns streams into items: segments of control steps, or groups of chat episodes."""

    @property
    def term(self) -> Term[Any, Any]: ...

    async def work(self) -> None:
        """Whatever must go on beside the streams."""

    async def serve(self, remote: Any) -> None:
        """Plays one stream to its end. Raises `Dismissed` to end it, and `Left` if the environment goes first."""
