"""An OpenEnv server's environment, played as text over its WebSocket."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from headrace.agents.episode import restart_clock
from headrace.agents.protocols import Environment, Outcome
from headrace.agents.user_code import Fault, inline
from headrace.chat import Task
from headrace.errors import InputError, needs_extra, one_line

with needs_extra("agents"):
    import aiohttp

MAX_RETRY_SECONDS = 1.0

_KWARGS = {"action_key": str, "observation_key": str, "instructions": str, "reset": dict}
_WHOLE_NUMBER = re.compile(r"(?<![\w.])-?\d{1,100}(?!\d)")


@dataclass(frozen=True)
class _Server:
    session: aiohttp.ClientSession
    url: str
    fields: dict[str, Any]
    """The schema of each field of an action."""
    action_key: str | None
    """The field that a reply fills. None if a reply is the whole action, as JSON."""
    observation_key: str | None
    instructions: str
    reset: dict[str, Any]


@asynccontextmanager
async def connect(url: str, kwargs: Mapping[str, Any], timeout: float) -> AsyncIterator[Callable[[Task], Environment]]:
    for name, value in kwargs.items():
        if not isinstance(value, _KWARGS.get(name, ())):
            raise InputError(
                f"env.kwargs.{name}: an OpenEnv server takes the texts action_key, observation_key and instructions, "
                "and the table reset"
            )
    base = re.sub(r"^ws", "http", url).rstrip("/").removesuffix("/ws")
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        try:
            async with asyncio.timeout(timeout), session.get(f"{base}/schema", raise_for_status=True) as response:
                schemas = await response.json()
            action, observation = schemas["action"], schemas["observation"]
            fields = {name: field for name, field in action["properties"].items() if name != "metadata"}
        except Exception as error:
            raise InputError(f"env.id: no OpenEnv server answers at {url}: {one_line(error)}") from error
        for name, known in ("action_key", fields), ("observation_key", observation.get("properties", {})):
            if name in kwargs and kwargs[name] not in known:
                raise InputError(f"env.kwargs.{name}: the server has no {kwargs[name]!r}, only {', '.join(known)}")
        needed = action.get("required") or list(fields)
        key = kwargs.get("action_key", needed[0] if len(needed) == 1 else None)
        instructions = kwargs.get("instructions", _instructions(action, fields, key))
        server = _Server(
            session, f"{base}/ws", fields, key, kwargs.get("observation_key"), instructions, kwargs.get("reset", {})
        )
        yield partial(_Remote, server)


def _instructions(action: dict[str, Any], fields: dict[str, Any], key: str | None) -> str:
    if key is not None and fields[key].get("type") == "string" and "enum" not in fields[key]:
        return ""
    wanted = {**action, "properties": fields} if key is None else fields[key]
    wanted = {name: value for name, value in wanted.items() if name != "title"}
    if "$defs" in action:
        wanted["$defs"] = action["$defs"]
    return f"Reply with JSON that fits this schema: {json.dumps(wanted)}"


class _Remote:
    @inline
    def __init__(self, server: _Server, task: Task) -> None:
        self._server, self._task = server, task
        self._socket: aiohttp.ClientWebSocketResponse[Any] | None = None

    async def reset(self) -> Any:
        server, pause = self._server, 0.02
        while True:
            self._socket = await server.session.ws_connect(server.url)
            data = await self._request("reset", {"seed": self._task["seed"], **server.reset})
            if data.get("code") != "CAPACITY_REACHED":
                break
            await self._socket.close()
            await asyncio.sleep(pause := min(2 * pause, MAX_RETRY_SECONDS))
            restart_clock.get()()
        prompt = self._task.get("prompt", "")
        parts = [prompt if isinstance(prompt, str) else "", server.instructions, self._outcome(data).observation]
        first = {"role": "user", "content": "\n\n".join(filter(None, parts))}
        return [*prompt, first] if isinstance(prompt, list) else first

    async def step(self, reply: str) -> Outcome:
        action = self._action(reply)
        if not isinstance(action, dict):
            return Outcome("Error: the reply must hold a JSON object.")
        data = await self._request("step", action)
        if data.get("code") == "VALIDATION_ERROR":
            errors = [(".".join(map(str, each["loc"])), each["msg"]) for each in data.get("errors", [])]
            # The server gives the same code when its own observation is invalid, which is not the model's doing.
            if errors and all(place.split(".")[0] in {"", *action, *self._server.fields} for place, _ in errors):
                return Outcome("Error: " + "; ".join(f"{place}: {message}" for place, message in errors))
        return self._outcome(data)

    async def close(self) -> None:
        if self._socket is not None:
            try:
                with suppress(ConnectionError):
                    await self._socket.send_json({"type": "close"})
            finally:
                await self._socket.close()

    def _action(self, reply: str) -> Any:
        key = self._server.action_key
        if key is None:
            return _json(reply[reply.find("{") : reply.rfind("}") + 1], None)
        field = self._server.fields[key]
        if "enum" not in field and any(each.get("type") == "string" for each in field.get("anyOf", [field])):
            return {key: reply}
        if field.get("type") == "integer" and (numbers := _WHOLE_NUMBER.findall(reply)):
            return {key: int(numbers[-1])}
        return {key: _json(reply, reply.strip())}

    async def _request(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        assert self._socket is not None
        with suppress(ConnectionError):  # a server that has hung up may first have said why
            await self._socket.send_json({"type": kind, "data": data})
        answer = await self._socket.receive()
        if answer.type is not aiohttp.WSMsgType.TEXT:
            raise Fault("OpenEnv server hung up", str(answer.data))
        return dict(answer.json()["data"])

    def _outcome(self, data: dict[str, Any]) -> Outcome:
        if "observation" not in data:
            raise Fault(f"OpenEnv server answered {data.get('code')}", json.dumps(data))
        fields, key = data["observation"], self._server.observation_key
        shown = {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in fields.items()
            if (name == key if key else name != "metadata" and value not in (None, ""))
        }
        text = "\n".join(shown.values() if len(shown) == 1 else (f"{name}: {value}" for name, value in shown.items()))
        success = fields.get("success") if data["done"] else None
        return Outcome(text, data.get("reward") or 0.0, data["done"], success if isinstance(success, bool) else None)


def _json(text: str, otherwise: Any) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return otherwise
