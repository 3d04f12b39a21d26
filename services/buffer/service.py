"""The buffer's gRPC service: translates messages to and from the operations of rules.lua."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial, wraps
from typing import Any, TypeVar

from headrace import serving
from headrace.services.buffer.store import Store
from headrace.serving import Context, until_draining
from headrace.v1 import buffer_pb2 as pb
from headrace.v1 import buffer_pb2_grpc
from headrace.v1.space_pb2 import Spaces
from headrace.waiting import first

Request = TypeVar("Request")
Response = TypeVar("Response")


def _unary(
    handler: Callable[["Buffer", Request], Coroutine[Any, Any, Response]],
) -> Callable[["Buffer", Request, Context], Coroutine[Any, Any, Response]]:
    @wraps(handler)
    async def with_statuses(self: "Buffer", request: Request, context: Context) -> Response:
        async with serving.statuses(context):
            return await handler(self, request)

    return with_statuses


class Buffer(buffer_pb2_grpc.BufferServiceServicer):
    def __init__(self, store: Store, draining: asyncio.Event) -> None:
        self._store, self._draining = store, draining

    async def _patiently(self, wait: Coroutine[Any, Any, Any]) -> Any:
        return await first(wait, until_draining(self._draining))

    @_unary
    async def Register(self, request: pb.RegisterRequest) -> pb.RegisterResponse:
        ledger = request.ledger
        checkpoint = {"produced": ledger.produced, "trained": ledger.trained, "dropped": dict(ledger.dropped)}
        if request.HasField("version"):
            checkpoint["version"] = request.version
        limits = request.batch_items, request.max_staleness, request.max_drop_share
        spaces = request.spaces.SerializeToString()
        if request.keep_all:
            await self._store.require_durable()
        kept = request.replay_items, int(request.keep_all)
        epoch, version = await self._store.apply(
            "register", request.run_id, request.config, *limits, spaces, json.dumps(checkpoint), *kept
        )
        return pb.RegisterResponse(epoch=epoch, version=version)

    async def WatchRun(self, request: pb.WatchRunRequest, context: Context) -> AsyncIterator[pb.WatchRunResponse]:
        sent = None
        async with serving.statuses(context):
            while True:
                with self._store.listening("run") as heard:
                    config, spaces, ended = run = await self._store.apply("describe")
                    if config and run != sent:
                        sent, spaces = run, spaces and Spaces.FromString(spaces)
                        yield pb.WatchRunResponse(config=config, spaces=spaces, ended=bool(int(ended)))
                    await self._patiently(self._store.hear(heard))

    @_unary
    async def Join(self, request: pb.JoinRequest) -> pb.JoinResponse:
        joining = self._store.apply_when_possible("run", "join", request.spaces.SerializeToString(), request.slots)
        spaces, first_slot = await self._patiently(joining)
        return pb.JoinResponse(spaces=Spaces.FromString(spaces), first_slot=first_slot)

    @_unary
    async def Admit(self, request: pb.AdmitRequest) -> pb.AdmitResponse:
        ticket = _name(request.ticket)
        arguments = "admit", ticket, request.items, request.stream
        granted = await self._patiently(self._store.apply_when_possible(f"grant {ticket}", *arguments))
        version, number = map(int, granted.split())
        return pb.AdmitResponse(version=version, number=number)

    @_unary
    async def Renew(self, request: pb.RenewRequest) -> pb.RenewResponse:
        held = await self._store.apply("renew", json.dumps([_name(ticket) for ticket in request.tickets]))
        return pb.RenewResponse(gone=[ticket for ticket, kept in zip(request.tickets, held, strict=True) if not kept])

    @_unary
    async def Release(self, request: pb.ReleaseRequest) -> pb.ReleaseResponse:
        reason = "" if request.unused else request.reason or "abandoned"
        await self._store.apply("release", _name(request.ticket), reason, *_report(request))
        return pb.ReleaseResponse()

    @_unary
    async def Put(self, request: pb.PutRequest) -> pb.PutResponse:
        ticket = request.ticket
        items = request.version, request.block, *_report(request)
        stored = await self._store.apply("put", _name(ticket), ticket.producer, ticket.sequence, *items)
        return pb.PutResponse(stored=bool(stored))

    @_unary
    async def Deposit(self, request: pb.DepositRequest) -> pb.DepositResponse:
        return pb.DepositResponse(version=await self._store.apply("deposit", request.key, request.block))

    @_unary
    async def Take(self, request: pb.TakeRequest) -> pb.TakeResponse:
        response = pb.TakeResponse()
        for block, start, stop in await self._patiently(self._store.take(request.epoch, request.version)):
            response.portions.add(block=block, start=start, stop=stop)
        return response

    @_unary
    async def ReadReplay(self, request: pb.ReadReplayRequest) -> pb.ReadReplayResponse:
        return pb.ReadReplayResponse(blocks=await self._store.apply("read_replay", request.epoch, request.start))

    @_unary
    async def Commit(self, request: pb.CommitRequest) -> pb.CommitResponse:
        ledger, episodes = await self._store.apply("commit", request.epoch, request.version)
        response = pb.CommitResponse.FromString(b"".join(episodes))
        response.ledger.CopyFrom(_ledger(*ledger))
        return response

    @_unary
    async def TakeEpisodes(self, request: pb.TakeEpisodesRequest) -> pb.TakeEpisodesResponse:
        reports = await self._store.apply("collect", request.epoch)
        return pb.TakeEpisodesResponse(episodes=pb.CommitResponse.FromString(b"".join(reports)).episodes)

    @_unary
    async def End(self, request: pb.EndRequest) -> pb.EndResponse:
        await self._store.apply("finish", request.epoch)
        return pb.EndResponse()

    @_unary
    async def GetLedger(self, request: pb.GetLedgerRequest) -> pb.GetLedgerResponse:
        ledger, stale, counters = await self._store.apply("ledger")
        return pb.GetLedgerResponse(ledger=_ledger(*ledger), stale_by_stream=_counts(stale), counters=_counts(counters))


def _name(ticket: pb.Ticket) -> str:
    return f"{ticket.producer}:{ticket.sequence}"


def _report(request: pb.PutRequest | pb.ReleaseRequest) -> tuple[bytes, str]:
    # Serialised messages merge when joined, so a commit's reply is these, one after another.
    return pb.CommitResponse(episodes=request.episodes).SerializeToString(), json.dumps(dict(request.counters))


def _counts(pairs: list[bytes]) -> dict[str, int]:
    return {name.decode(): int(count) for name, count in zip(pairs[::2], pairs[1::2], strict=True)}


def _ledger(produced: int, trained: int, leased: int, queued: int, in_update: int, dropped: list[bytes]) -> pb.Ledger:
    return pb.Ledger(
        produced=produced, trained=trained, leased=leased, queued=queued, in_update=in_update, dropped=_counts(dropped)
    )


async def serve(draining: asyncio.Event, *, listen: str, redis_url: str, namespace: str) -> None:
    """Runs a buffer until `draining` is set."""
    store = Store(redis_url, namespace)
    add = partial(buffer_pb2_grpc.add_BufferServiceServicer_to_server, Buffer(store, draining))

    async def work() -> None:
        await store.require_usable()
        await store.maintain()

    try:
        async with serving.listening(listen, {"BufferService": add}):
            await first(work(), draining.wait())
    finally:
        await store.close()
