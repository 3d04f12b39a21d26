"""Tools: what the model is told of them, and how its calls are answered."""

import inspect
import json
import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from headrace.agents.user_code import Fault, call, is_inline
from headrace.chat import Message, ToolCall, ToolSchema
from headrace.errors import needs_extra
from headrace.waiting import together

MAX_RESULT = 8000
"""Characters of a tool's result that the model sees: the first half and the last."""


class ToolError(Exception):
    """The model's mistake. It reads the message, and its episode goes on."""


@dataclass(frozen=True)
class Tool:
    schema: ToolSchema
    run: Callable[[str], Awaitable[Any]]
    """Takes the arguments as JSON. Raises `ToolError` or `Fault`."""
    inline: bool = False
    """Whether `run` never waits."""

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])


def schema(name: str, description: str, parameters: dict[str, Any]) -> ToolSchema:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def from_function(function: Callable[..., Any]) -> Tool:
    """A typed function or method, plain or async, described by its signature and docstring."""
    method = inspect.ismethod(function)
    described, validate = _describe(function.__func__ if inspect.ismethod(function) else function, method)
    what = f"tool {function.__name__}"

    async def run(arguments: str) -> Any:
        try:
            return await call(what, partial(function, **validate(arguments)))
        except Fault as fault:
            if isinstance(fault.__cause__, ToolError):
                raise fault.__cause__ from None
            raise

    return Tool(described, run, is_inline(function))


@lru_cache(maxsize=1024)
def _describe(function: Callable[..., Any], method: bool) -> tuple[ToolSchema, Callable[[str], dict[str, Any]]]:
    with needs_extra("agents"):
        import docstring_parser
        from pydantic import TypeAdapter, ValidationError

    parameters = list(inspect.signature(function).parameters.values())[method:]
    if any(each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters):
        raise TypeError(f"every parameter of {function.__name__} must be one that can be passed by name")

    # Pydantic calls the function that it validates for, so it gets a stand-in.
    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    named = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    collect.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    collect.__annotations__ = typing.get_type_hints(function, include_extras=True)
    adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(typing.cast(Any, collect))

    def validate(arguments: str) -> dict[str, Any]:
        try:
            return adapter.validate_json(arguments or "{}")
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}" for each in error.errors())
            raise ToolError("; ".join(faults)) from None

    documented = docstring_parser.parse(inspect.getdoc(function) or "")
    described = {each.arg_name: each.description for each in documented.params}
    shape = adapter.json_schema()
    shape.pop("additionalProperties", None)
    for name, field in shape["properties"].items():
        field.pop("title", None)
        if described.get(name):
            field.setdefault("description", described[name])
    return schema(function.__name__, (documented.description or "").strip(), shape), validate


async def answer(calls: Sequence[ToolCall], tools: Mapping[str, Tool]) -> list[Message]:
    """A tool message for each call, in order. The calls run in parallel."""
    messages: list[Message] = [{"role": "tool", "tool_call_id": each.id} for each in calls]

    async def fill(message: Message, wanted: ToolCall) -> None:
        message["content"] = _capped(await _result(wanted, tools))

    if len(calls) == 1 or all(each.name not in tools or tools[each.name].inline for each in calls):
        for message, wanted in zip(messages, calls, strict=True):
            await fill(message, wanted)
    else:
        await together(*map(fill, messages, calls))
    return messages


async def _result(wanted: ToolCall, tools: Mapping[str, Tool]) -> str:
    if wanted.error:
        return f"Error: {wanted.error}"
    if wanted.name not in tools:
        return f"Error: there is no tool {wanted.name!r}. The tools are: {', '.join(tools)}"
    try:
        result = await tools[wanted.name].run(wanted.arguments)
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=_plain)
    except ToolError as error:
        return f"Error: {error}"
    except Fault:
        raise
    except Exception as error:  # from a validator of the tool's own, or a result that is not JSON
        raise Fault(f"tool {wanted.name} raised {type(error).__name__}") from error


def _plain(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    return value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value)


def _capped(text: str) -> str:
    if len(text) <= MAX_RESULT:
        return text
    half = MAX_RESULT // 2
    return f"{text[:half]}\n[{len(text) - MAX_RESULT} characters left out]\n{text[-half:]}"
