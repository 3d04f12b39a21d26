"""Relaying an outside environment's chat to a collector, and handing it its tasks."""

import asyncio
import json
from contextlib import suppress
from typing import Any

import grpc

from headrace import rpc
from headrace.agents.tasks import Tasks
from headrace.chat import NO_TASK, Ending
from headrace.chat_wire import ChatRemote, write_finish
from headrace.errors import HeadraceError, one_line
from headrace.play import EOF, Left
from headrace.v1.chat_pb2 import ChatRequest, ChatResponse
from headrace.v1.play_pb2 import PlayRequest, PlayResponse
from headrace.v1.play_pb2_grpc import PlayServiceStub
from headrace.waiting import first


async def relay(remote: ChatRemote, collector: grpc.aio.Channel, tasks: Tasks, draining: asyncio.Event) -> None:
    """Ends as the collector's stream does."""
    stub: Any = PlayServiceStub(collector)
    call, up, down = stub.Play(wait_for_ready=True), asyncio.Lock(), asyncio.Lock()

    async def send(request: PlayRequest) -> None:
        async with up:
            await call.write(request)

    async def pass_up() -> None:
        # A write fails like this on a call that has ended. Its status says why.
        with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
            with suppress(Left):
                async for request in remote.requests():
                    request.hosted = request.evaluation = False
                    await send(PlayRequest(chat=request))
            await call.done_writing()
        await asyncio.Future()

    async def pass_down() -> None:
        with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
            while (response := await call.read()) is not EOF:
                for start in list(response.chat.starts):
                    try:
                        start.task = json.dumps(await tasks.task(start.group))
                    except HeadraceError as error:
                        failure = write_finish(start.episode, Ending("failed", cause=NO_TASK, detail=one_line(error)))
                        await send(PlayRequest(chat=ChatRequest(finishes=[failure], wanted=1)))
                        response.chat.starts.remove(start)
                async with down:
                    await remote.write(response)

    async def retire_on_drain() -> None:
        await draining.wait()
        async with down:
            await remote.write(PlayResponse(chat=ChatResponse(retiring=True)))
        await asyncio.Future()

    try:
        await first(pass_down(), pass_up(), retire_on_drain())
        if (code := await call.code()) != grpc.StatusCode.OK:
            raise rpc.StatusError(grpc.StatusCode.UNAVAILABLE if code in rpc.TRANSIENT else code, await call.details())
    finally:
        call.cancel()
