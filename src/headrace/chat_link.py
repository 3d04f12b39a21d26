"""The environment's end of chat on `Play`: gets episodes, and asks for their turns, across reconnections."""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import grpc

from headrace import chat_wire, rpc
from headrace.chat import Ending, Message, OutOfContext, Reply, Task, ToolSchema
from headrace.errors import InputError
from headrace.play import EOF
from headrace.v1 import chat_pb2 as pb
from headrace.v1.play_pb2 import PlayRequest
from headrace.v1.play_pb2_grpc import PlayServiceStub
from headrace.waiting import cancel, first, together

_OWN_NUMBERS = 2**31  # a collector's numbers for episodes stay below these


class _Line:
    """One stream."""

    def __init__(self) -> None:
        self.outbox = chat_wire.Outbox(PlayRequest)
        self.episodes: dict[int, Episode] = {}
        self.own_numbers = count(_OWN_NUMBERS)
        self.retired, self.lost = asyncio.Event(), False

    def close_if_spent(self) -> None:
        if self.retired.is_set() and not self.episodes:
            self.outbox.close()


class Episode:
    """One member of a group, handed to an environment. It must be finished."""

    def __init__(self, link: "Link", line: _Line, start: pb.Start) -> None:
        self._link, self._line, self._number = link, line, start.episode
        self.group, self.member = start.group, start.member
        self.task: Task = json.loads(start.task or "{}")
        self.turns = 0
        self.cancelled: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Gives the reason, once it is known that the episode will not be trained on. Its turns are still answered."""
        self._reply: asyncio.Future[pb.Reply] | None = None
        self._on_text: Callable[[str], object] | None = None
        line.episodes[start.episode] = self

    async def ask(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        on_text: Callable[[str], object] | None = None,
    ) -> Reply:
        """The model's reply to the whole conversation. `on_text` gets its content in pieces, as they come.

        Raises:
            OutOfContext: The episode has used up its context or its turns.
            InputError: The messages were refused.
            StatusError: The connection was lost meanwhile.
        """
        if self._reply:
            raise InputError("an episode takes one turn at a time")
        turn = chat_wire.write_turn(messages, tools, max_tokens=max_tokens, stop=stop, stream=bool(on_text))
        if self._line.lost:
            self._line = self._link.line
            self._number = next(self._line.own_numbers)
            self._line.episodes[self._number] = self
        turn.episode = self._number
        self._line.outbox.open().chat.turns.append(turn)
        self._reply, self._on_text = asyncio.get_running_loop().create_future(), on_text
        reply = await self._reply
        if reply.kind == pb.REPLY_KIND_NO_ROOM:
            raise OutOfContext(reply.content)
        if reply.kind == pb.REPLY_KIND_INVALID:
            raise InputError(reply.content)
        self.turns += 1
        return chat_wire.read_reply(reply)

    def finish(self, ending: Ending) -> None:
        """Only the first call counts."""
        if self._line.episodes.pop(self._number, None):
            self._line.outbox.open().chat.finishes.append(chat_wire.write_finish(self._number, ending))
            self._line.close_if_spent()

    def hear(self, reply: pb.Reply) -> None:
        if reply.kind == pb.REPLY_KIND_PIECE:
            if self._on_text:
                self._on_text(reply.content)
            return
        waiting, self._reply = self._reply, None
        if waiting and not waiting.done():
            waiting.set_result(reply)

    def give_up(self, reason: str) -> None:
        if not self.cancelled.done():
            self.cancelled.set_result(reason)
        if self._line.lost and (waiting := self._reply):
            self._reply = None
            if not waiting.done():
                waiting.set_exception(rpc.StatusError(grpc.StatusCode.UNAVAILABLE, reason))


Play = Callable[[Episode], Coroutine[Any, Any, Ending]]


class Link:
    """`run` or `keep_playing` must be running."""

    def __init__(
        self,
        channel: grpc.aio.Channel,
        metadata: Sequence[tuple[str, str]] = (),
        patience: float | None = None,
        **role: bool,
    ) -> None:
        """It waits `patience` seconds for a lost peer. `role` has the fields that a gateway sets."""
        self._channel, self._metadata, self._patience, self._role = channel, metadata, patience, role
        self._waiting: deque[asyncio.Future[Episode]] = deque()
        self._calls: set[asyncio.Task[None]] = set()
        self._outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.line = self._new_line()

    async def episode(self) -> Episode:
        """Waits for the next one."""
        self._waiting.append(waiting := asyncio.get_running_loop().create_future())
        self.line.outbox.open().chat.wanted += 1
        try:
            episode: Episode = await waiting
        except asyncio.CancelledError:
            if waiting.done() and not waiting.cancelled():
                waiting.result().finish(Ending("cancelled"))
            raise
        return episode

    async def run(self) -> None:
        """Returns when the run has ended."""
        try:
            while not self._outcome.done():
                await rpc.connected(self._channel, self._patience)
                self._calls.add(call := asyncio.create_task(self._call(line := self.line)))
                call.add_done_callback(self._calls.discard)
                await line.retired.wait()
                if line.lost:
                    await asyncio.sleep(rpc.RETRY_SECONDS)
            self._outcome.result()
        finally:
            await cancel(*self._calls)

    async def keep_playing(self, play: Play, slots: int, leaving: asyncio.Event) -> None:
        """Plays this many episodes at once, until the run ends, or `leaving` is set and they have finished."""
        waiting: set[asyncio.Task[Any]] = set()

        async def slot() -> None:
            while not leaving.is_set():
                waiting.add(getting := asyncio.create_task(self.episode()))
                getting.add_done_callback(waiting.discard)
                await asyncio.wait([getting])
                if not getting.cancelled():
                    await _play_out(getting.result(), play)

        async def stop_waiting() -> None:
            try:
                await leaving.wait()
            finally:
                await cancel(*waiting)

        async def play_and_leave() -> None:
            await together(stop_waiting(), *(slot() for _ in range(slots)))
            self.line.outbox.close()
            if self._calls:  # cancelling them could lose the last rewards
                await asyncio.wait(self._calls)

        await first(self.run(), play_and_leave())

    def _new_line(self) -> _Line:
        line = _Line()
        self._waiting = deque(waiting for waiting in self._waiting if not waiting.done())
        line.outbox.open().chat.MergeFrom(pb.ChatRequest(wanted=len(self._waiting), **self._role))  # type: ignore[arg-type]
        return line

    def _retire(self, line: _Line) -> None:
        if line is self.line:
            self.line = self._new_line()
        line.retired.set()
        line.close_if_spent()

    async def _call(self, line: _Line) -> None:
        stub: Any = PlayServiceStub(self._channel)
        call = stub.Play(metadata=self._metadata)

        async def speak() -> None:
            # A write fails like this on a call that has ended. Its status says why.
            with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
                await line.outbox.send(call.write)
                await call.done_writing()
            await asyncio.Future()

        async def listen() -> None:
            with suppress(grpc.aio.AioRpcError):
                while (response := await call.read()) is not EOF:
                    self._hear(line, response.chat)

        try:
            await first(listen(), speak())
            if (code := await call.code()) not in (grpc.StatusCode.OK, *rpc.TRANSIENT):
                raise rpc.StatusError(code, await call.details())
            if code == grpc.StatusCode.OK and line is self.line and not self._outcome.done():
                self._outcome.set_result(None)
        except Exception as error:
            if not self._outcome.done():
                self._outcome.set_exception(error)
        finally:
            call.cancel()
            line.lost = True
            for episode in line.episodes.values():
                episode.give_up("the connection was lost")
            if self._outcome.done():
                self.line.retired.set()
            self._retire(line)

    def _hear(self, line: _Line, response: pb.ChatResponse) -> None:
        for start in response.starts:
            started = Episode(self, line, start)
            while self._waiting and self._waiting[0].done():
                self._waiting.popleft()
            if self._waiting:
                self._waiting.popleft().set_result(started)
            else:
                started.finish(Ending("cancelled"))
        for reply in response.replies:
            if episode := line.episodes.get(reply.episode):
                episode.hear(reply)
        for notice in response.cancels:
            if episode := line.episodes.get(notice.episode):
                episode.give_up(notice.reason)
        if response.retiring:
            self._retire(line)


async def _play_out(episode: Episode, play: Play) -> None:
    playing, ending = asyncio.create_task(play(episode)), Ending("cancelled", cause="its environment was stopped")
    try:
        rivals: list[asyncio.Future[Any]] = [playing, episode.cancelled]
        await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)
        if not episode.cancelled.done():
            ending = playing.result()
    finally:
        episode.finish(ending)
        if not playing.done() or episode.cancelled.done():
            await cancel(playing)
