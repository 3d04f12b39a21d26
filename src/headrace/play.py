"""The two ends of a `Play` stream. The gateway, which relays, is at both."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import grpc

from headrace import codec, rpc
from headrace.codec import Arrays
from headrace.episodes import Tally
from headrace.errors import InputError
from headrace.spaces import Spaces, conform, read_arrays
from headrace.step import Step
from headrace.v1 import play_pb2 as pb
from headrace.v1.play_pb2_grpc import PlayServiceStub
from headrace.waiting import cancel, first

if TYPE_CHECKING:
    from headrace.serving import Context

log = logging.getLogger(__name__)
EOF: Any = grpc.aio.EOF
REAL_TIME_RULE = "the run is in real time: call RobotService, as headrace.realtime does"
_CHAT_RULE = "this run trains a language model"
_CONTROL_RULE = "this is a control run, so send one Open, then one Step for each Act"


class Left(Exception):
    """The environment's end has closed the stream."""


@dataclass
class Player:
    """The environment's end: answers actions with steps, and keeps its episodes when it reconnects."""

    spaces: Spaces
    observation: Arrays
    tally: Tally
    step: Callable[[Arrays, bool], Awaitable[Step]]
    """(actions, whether they end a segment) -> what followed. May raise `Left`."""
    placement: pb.Placement = field(default_factory=pb.Placement)
    leaving: asyncio.Event = field(default_factory=asyncio.Event)
    """Set this to leave when the segment is complete."""
    on_episodes: Callable[[list[pb.Episode]], object] = lambda episodes: None

    async def play(
        self,
        channel: grpc.aio.Channel,
        metadata: Sequence[tuple[str, str]] = (),
        patience: float | None = None,
        reconnect: bool = True,
    ) -> None:
        """Plays until the run ends or `leaving` is set. Waits `patience` seconds for a lost peer."""
        stub: Any = PlayServiceStub(channel)
        while True:
            await first(rpc.connected(channel, patience), self.leaving.wait())
            if self.leaving.is_set():
                return
            call = stub.Play(metadata=metadata)
            try:
                # A write fails like this on a call that has ended. Its status says why.
                with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
                    await self._converse(call)
                code, details = await call.code(), await call.details()
            finally:
                call.cancel()
            if code == grpc.StatusCode.OK:
                return
            if code not in rpc.TRANSIENT:
                raise rpc.StatusError(code, details)
            if not reconnect:
                return
            log.debug("reconnecting: %s", details)
            await asyncio.sleep(rpc.RETRY_SECONDS)

    async def _converse(self, call: Any) -> None:
        slots = len(self.tally.returns)
        opening = pb.Open(spaces=self.spaces.to_proto(), slots=slots, placement=self.placement)
        codec.write_all(opening.observation, self.observation)
        self.tally.write(opening)
        await call.write(pb.PlayRequest(open=opening))
        paused = True
        with suppress(Left):
            while (response := await (self._read_or_leave(call) if paused else call.read())) is not EOF:
                paused = response.act.ends_segment
                step = await self.step(read_arrays(self.spaces.action, response.act.action, slots), paused)
                step = step.conformed(self.spaces)
                self.observation = step.observation
                self.placement.step += 1
                if episodes := self.tally.add(step):
                    self.on_episodes(episodes)
                await call.write(step.to_request())
            return
        await _hang_up(call, call.read())

    async def _read_or_leave(self, call: Any) -> Any:
        reading, leaving = asyncio.ensure_future(call.read()), asyncio.ensure_future(self.leaving.wait())
        try:
            await asyncio.wait([reading, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not self.leaving.is_set():
                return reading.result()
            await _hang_up(call, reading)
            return EOF
        finally:
            await cancel(reading, leaving)


async def _hang_up(call: Any, reading: Awaitable[Any]) -> None:
    """Waits for the other end to finish. Cancelling the call instead could lose the last step."""
    await call.done_writing()
    response = await reading
    while response is not EOF:
        response = await call.read()


class Remote:
    """The serving end: a batch of slots that has called in."""

    def __init__(self, context: "Context", opening: pb.Open, timeout: float) -> None:
        self._context, self._timeout = context, timeout
        self._pending: asyncio.Future[Any] | None = None
        self.slots, self.placement = opening.slots, opening.placement
        self.spaces = Spaces.from_proto(opening.spaces)
        leaves = self.spaces.observation
        self.observation = conform(leaves, read_arrays(leaves, opening.observation, self.slots))
        self.tally = Tally.read(opening)
        self._interrupted = asyncio.Event()
        self.pause()

    @classmethod
    async def accept(cls, context: "Context", timeout: float) -> "Remote":
        """Reads the `Open`. That, and each later step, may take `timeout` seconds."""
        request = await receive(context.read(), "open", timeout)
        if not request.open.slots:
            raise InputError("a stream needs at least one slot")
        return cls(context, request.open, timeout)

    def pause(self) -> None:
        """Listens until the next `step`, so that `interruption` notices what happens during a long wait."""
        if not self._pending:
            self._pending = asyncio.ensure_future(self._context.read())
            self._pending.add_done_callback(lambda done: self._interrupted.set() if done is self._pending else None)

    async def interruption(self) -> None:
        """Raises once the other end leaves, or speaks, during a pause."""
        await self._interrupted.wait()
        self._object()

    async def step(self, actions: Arrays, ends_segment: bool) -> Step:
        if self._pending and self._pending.done():
            self._object()
        pending, self._pending = self._pending, None
        response = pb.PlayResponse()
        codec.write_all(response.act.action, actions)
        response.act.ends_segment = ends_segment
        await self._context.write(response)
        request = await receive(pending or self._context.read(), "step", self._timeout)
        step = Step.from_proto(request.step, self.spaces, self.slots)
        self.observation = step.observation
        if ends_segment:
            self.pause()
        return step

    def close(self) -> None:
        if self._pending:
            self._pending.cancel()

    def _object(self) -> NoReturn:
        assert self._pending
        if self._pending.result() is EOF:
            raise Left
        raise InputError("a message came out of turn: send one Step for each Act")


async def receive(reading: Awaitable[Any], kind: str, timeout: float | None) -> pb.PlayRequest:
    try:
        async with asyncio.timeout(timeout):
            request: pb.PlayRequest = await reading
    except TimeoutError:
        message = f"no {kind} came within env.step_timeout ({timeout:g} s)"
        raise rpc.StatusError(grpc.StatusCode.DEADLINE_EXCEEDED, message) from None
    if request is EOF:
        raise Left
    if request.WhichOneof("kind") != kind:
        raise InputError(f"expected a message with {kind} set: {_CHAT_RULE if kind == 'chat' else _CONTROL_RULE}")
    return request
