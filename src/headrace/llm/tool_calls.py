"""Tool calls as text: reading them from a reply, and teaching them to a model whose template has none."""

import json
import re
import secrets
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from headrace.chat import Message, ToolCall, ToolSchema

OPENING = "<tool_call>"
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_BARE = re.compile(r'\s*\{\s*"(?:name|type)"')
_FORM = '{"name": NAME, "arguments": {...}}'


def read(text: str, bare: bool) -> tuple[str, tuple[ToolCall, ...]]:
    """The text before the first call, and the calls. With `bare`, as for Llama 3, a call is a reply of JSON alone."""
    if bare:
        return ("", (_call(text),)) if _BARE.match(text) else (text, ())
    if (start := text.find(OPENING)) < 0:
        return text, ()
    return text[:start].rstrip(), tuple(map(_call, _TAGGED.findall(text, start)))


def _call(text: str) -> ToolCall:
    name = f"call_{secrets.token_hex(6)}"
    try:
        record = json.loads(text)
        arguments = record.get("arguments", record.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if isinstance(record["name"], str) and isinstance(arguments, dict):
            call = ToolCall(name, record["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
            (call.name + call.arguments).encode()  # JSON can spell half of a character, which no wire carries
            return call
    except (ValueError, RecursionError) as error:
        return ToolCall(name, "", "", f"the tool call is not valid JSON: {getattr(error, 'msg', 'bad value')}")
    except (AttributeError, KeyError):
        pass
    return ToolCall(name, "", "", f"a tool call must have the form {_FORM}")


def with_objects(message: Message) -> Message:
    """Templates want a call's arguments as an object, where OpenAI's API has them as a string."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": _parsed(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def spelled_out(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> list[Message]:
    """The same conversation with only system, user and assistant text."""
    plain: list[Message] = []
    for answers, run in groupby(messages, lambda message: message["role"] == "tool"):
        if answers:
            text = "\n".join(f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            plain.append({"role": "user", "content": text})
            continue
        for message in run:
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
            parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            plain.append({"role": message["role"], "content": "\n".join(filter(None, parts))})
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    guide = f"You have these tools:\n{listed}\n\nTo use one, write <tool_call>{_FORM}</tool_call>"
    if plain[0]["role"] == "system":
        return [{"role": "system", "content": f"{plain[0]['content']}\n\n{guide}"}, *plain[1:]]
    return [{"role": "system", "content": guide}, *plain]
