"""OpenAI's chat completions, as the turns of one episode."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import BaseModel, Field

from headrace.chat import Message, Reply, ToolSchema
from headrace.chat_link import Episode
from headrace.waiting import Latest

_MAX_CORRECTIONS = 2


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class Completion(BaseModel):
    """A request. What would change the distribution, such as `temperature` or `response_format`, is ignored."""

    messages: list[Message] = Field(min_length=1)
    tools: list[ToolSchema] | None = None
    tool_choice: Any = None
    max_tokens: int | None = Field(None, ge=1, lt=2**32)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**32)
    stop: str | list[str] | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


@dataclass
class Turn:
    asked: Completion
    head: dict[str, Any]
    text: Latest[str] = field(default_factory=Latest)
    """The content so far."""
    failed: bool = False
    reply: asyncio.Task[Reply] = field(init=False)

    def wake(self, reply: asyncio.Task[Reply]) -> None:
        self.failed = reply.cancelled() or reply.exception() is not None
        self.text.set(self.text.value)


class Session:
    def __init__(self, episode: Episode, model: str) -> None:
        self.episode, self.model, self.heard = episode, model, time.monotonic()
        self._one_at_a_time = asyncio.Lock()
        self._last: Turn | None = None
        self._seen: tuple[list[Message], list[Message]] = [], []  # the harness's messages, and the model's

    def turn(self, asked: Completion, repeated: bool) -> Turn:
        """Begins a turn. A client that retries gets the one that it missed, so that no reply is trained on unseen."""
        last = self._last
        if repeated and last and last.asked == asked and not last.failed:
            return last
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": self.model}
        self._last = turn = Turn(asked, head)
        turn.reply = asyncio.create_task(self._reply(turn))
        turn.reply.add_done_callback(turn.wake)
        return turn

    async def _reply(self, turn: Turn) -> Reply:
        """A call that cannot be read has no form in this API, so the model hears of it here, and tries again."""
        asked, (theirs, ours) = turn.asked, self._seen
        tools = asked.tools or [] if asked.tool_choice != "none" else []
        options: dict[str, Any] = {
            "max_tokens": asked.max_completion_tokens or asked.max_tokens,
            "stop": list(filter(None, [asked.stop] if isinstance(asked.stop, str) else asked.stop or [])),
            "on_text": (lambda text: turn.text.set((turn.text.value or "") + text)) if asked.stream else None,
        }
        messages = ours + asked.messages[len(theirs) :] if asked.messages[: len(theirs)] == theirs else asked.messages
        async with self._one_at_a_time:
            for left in reversed(range(_MAX_CORRECTIONS + 1)):
                shown = turn.text.value or ""
                reply = await self.episode.ask(messages, tools, **options)
                if not left or not any(call.error for call in reply.tool_calls):
                    break
                messages = [*messages, reply.message()]
                for call in reply.tool_calls:
                    error = call.error or "not run, because another call could not be read"
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Error: {error}"})
        self._seen, self.heard = (asked.messages, messages), time.monotonic()
        return replace(
            reply, content=shown + reply.content, tool_calls=tuple(c for c in reply.tool_calls if not c.error)
        )


def whole(turn: Turn, reply: Reply) -> dict[str, Any]:
    message = reply.message() | ({"content": None} if reply.tool_calls and not reply.content else {})
    choice = {
        "index": 0,
        "message": message | _reasoning(reply),
        "logprobs": None,
        "finish_reason": _finish_reason(reply),
    }
    return turn.head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}


async def chunks(turn: Turn) -> AsyncIterator[dict[str, Any]]:
    head, opening, sent = turn.head | {"object": "chat.completion.chunk"}, {"role": "assistant"}, 0

    def chunk(delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        return head | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}]}

    turn.text.set(turn.text.value or "")
    while True:
        text = await turn.text.get(lambda text: len(text) > sent or turn.reply.done())  # noqa: B023
        if turn.reply.done():
            break
        yield chunk(opening | {"content": text[sent:]})
        opening, sent = {}, len(text)
    reply = turn.reply.result()
    yield chunk(opening | {"content": reply.content[sent:]} | _reasoning(reply))
    for index, call in enumerate(reply.message().get("tool_calls", ())):
        yield chunk({"tool_calls": [{"index": index, **call}]})
    yield chunk({}, _finish_reason(reply))
    if turn.asked.stream_options and turn.asked.stream_options.include_usage:
        yield head | {"choices": [], "usage": _usage(reply)}


def _reasoning(reply: Reply) -> dict[str, str]:
    return {"reasoning_content": reply.reasoning} if reply.reasoning else {}


def _finish_reason(reply: Reply) -> str:
    return "tool_calls" if reply.tool_calls else "length" if reply.cut_short else "stop"


def _usage(reply: Reply) -> dict[str, int]:
    total = reply.prompt_tokens + reply.reply_tokens
    return {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.reply_tokens, "total_tokens": total}
