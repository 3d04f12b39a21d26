"""Chat on a `Play` stream: its messages, and the serving end."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from headrace import play
from headrace.chat import Ending, Message, Reply, Status, ToolCall, ToolSchema
from headrace.errors import InputError, one_line
from headrace.v1 import chat_pb2 as pb
from headrace.v1.play_pb2 import PlayRequest, PlayResponse
from headrace.waiting import cancel, first

if TYPE_CHECKING:
    from headrace.serving import Context

MAX_EPISODES = 65536
"""On one stream."""
_MAX_STOPS, _MAX_CAUSE, _MAX_DETAIL = 16, 120, 4000
_WRITE_SECONDS = 2.0
_ROLES = "system", "user", "assistant", "tool"
Envelope = TypeVar("Envelope", PlayRequest, PlayResponse)


def write_turn(messages: Sequence[Message], tools: Sequence[ToolSchema], **fields: Any) -> pb.Turn:
    """From the shapes of OpenAI's API."""
    try:
        turn = pb.Turn(**fields)
        for message in messages:
            calls = [
                pb.ToolCall(
                    id=call.get("id"), name=call["function"]["name"], arguments=_json(call["function"]["arguments"])
                )
                for call in message.get("tool_calls") or ()
            ]
            turn.messages.add(
                role="system" if message["role"] == "developer" else message["role"],
                content=_text(message.get("content")),
                tool_calls=calls,
                tool_call_id=message.get("tool_call_id"),
                name=message.get("name"),
            )
        for tool in (tool["function"] for tool in tools):
            parameters = json.dumps(tool.get("parameters") or {})
            turn.tools.add(name=tool["name"], description=tool.get("description"), parameters=parameters)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"the messages or tools are malformed: {one_line(error)[:200]}") from None
    return turn


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if any(part["type"] != "text" for part in content):
        raise InputError("the model reads only text")
    return "".join(part["text"] for part in content)


def read_turn(turn: pb.Turn) -> tuple[list[Message], list[ToolSchema]]:
    if not turn.messages:
        raise InputError("a turn needs at least one message")
    if len(turn.stop) > _MAX_STOPS or not all(turn.stop):
        raise InputError(f"a turn may have {_MAX_STOPS} stop strings, and none may be empty")
    try:
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters or "{}")}
            for tool in turn.tools
        ]
    except (ValueError, RecursionError) as error:
        raise InputError(f"a tool's parameters are not valid JSON: {one_line(error)}") from None
    return list(map(_read_message, turn.messages)), [{"type": "function", "function": tool} for tool in functions]


def _read_message(sent: pb.Message) -> Message:
    if sent.role not in _ROLES:
        raise InputError(f"a message's role must be one of {', '.join(_ROLES)}, not {sent.role!r:.40}")
    message: Message = {"role": sent.role, "content": sent.content}
    if sent.tool_calls:
        message["tool_calls"] = Reply("", _read_calls(sent.tool_calls)).message()["tool_calls"]
    return message | {name: value for name in ("tool_call_id", "name") if (value := getattr(sent, name))}


def _read_calls(calls: Iterable[pb.ToolCall]) -> tuple[ToolCall, ...]:
    return tuple(ToolCall(call.id, call.name, call.arguments, call.error) for call in calls)


def write_reply(episode: int, reply: Reply) -> pb.Reply:
    return pb.Reply(
        episode=episode,
        kind=pb.REPLY_KIND_CUT_SHORT if reply.cut_short else pb.REPLY_KIND_COMPLETE,
        content=reply.content,
        tool_calls=[pb.ToolCall(**vars(call)) for call in reply.tool_calls],
        prompt_tokens=reply.prompt_tokens,
        reply_tokens=reply.reply_tokens,
        reasoning=reply.reasoning,
    )


def read_reply(reply: pb.Reply) -> Reply:
    cut_short = reply.kind == pb.REPLY_KIND_CUT_SHORT
    return Reply(
        reply.content,
        _read_calls(reply.tool_calls),
        cut_short,
        reply.prompt_tokens,
        reply.reply_tokens,
        reply.reasoning,
    )


def status_code(status: Status) -> Any:
    return pb.Status.Value(f"STATUS_{status.upper()}")


def status_name(code: Any) -> Any:
    if code not in pb.Status.values():
        raise InputError(f"unknown status {code}")
    return pb.Status.Name(code or pb.STATUS_DONE).removeprefix("STATUS_").lower()


def write_finish(episode: int, ending: Ending) -> pb.Finish:
    # What an exception says may hold half of a character, which no wire carries.
    cause, detail = (text.encode(errors="replace").decode() for text in (ending.cause, ending.detail[-_MAX_DETAIL:]))
    status = status_code(ending.status)
    return pb.Finish(
        episode=episode, status=status, reward=ending.reward, success=ending.success, cause=cause, detail=detail
    )


def read_finish(finish: pb.Finish) -> Ending:
    success = finish.success if finish.HasField("success") else None
    cause = " ".join(finish.cause[:_MAX_CAUSE].split())
    return Ending(status_name(finish.status), finish.reward, success, cause, finish.detail[-_MAX_DETAIL:])


class Outbox(Generic[Envelope]):
    """Whatever is said while a write is under way goes out together in the next, so a busy stream has few messages."""

    def __init__(self, kind: type[Envelope]) -> None:
        self._kind: type[Envelope] = kind
        self._next: Envelope = kind()
        self._due, self._closed = asyncio.Event(), False

    def open(self) -> Envelope:
        """The message to add to, at once."""
        self._due.set()
        return self._next

    def close(self) -> None:
        self._closed = True
        self._due.set()

    async def send(self, write: Callable[[Envelope], Awaitable[Any]]) -> None:
        """Returns once it is closed and empty."""
        while not self._closed or self._due.is_set():
            await self._due.wait()
            self._due.clear()
            message, self._next = self._next, self._kind()
            if message.HasField("chat"):
                await write(message)


class ChatRemote:
    """The serving end: an environment that has called in."""

    def __init__(self, context: "Context", opening: pb.ChatRequest) -> None:
        self._context, self.opening = context, opening

    @classmethod
    async def accept(cls, context: "Context", timeout: float) -> "ChatRemote":
        return cls(context, (await play.receive(context.read(), "chat", timeout)).chat)

    async def requests(self) -> AsyncIterator[pb.ChatRequest]:
        """From the first. Raises `Left` after the last."""
        yield self.opening
        while True:
            yield (await play.receive(self._context.read(), "chat", None)).chat

    async def write(self, response: PlayResponse) -> None:
        writing = asyncio.ensure_future(self._context.write(response))
        try:
            await asyncio.shield(writing)
        except asyncio.CancelledError:
            # gRPC loses the status of a call that ends while a write is under way.
            await first(asyncio.wait([writing]), asyncio.sleep(_WRITE_SECONDS))
            await cancel(writing)
            raise

    async def interruption(self) -> None:
        """There is none: what comes during a wait is read after it."""
        await asyncio.Future()

    def close(self) -> None:
        """It holds nothing open."""
