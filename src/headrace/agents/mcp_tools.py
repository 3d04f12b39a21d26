"""The tools of an MCP server, over one connection that all episodes share."""

import asyncio
import json
import os
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from headrace.agents.tools import Tool, ToolError, schema
from headrace.errors import HeadraceError, InputError, needs_extra, one_line
from headrace.waiting import cancel

with needs_extra("agents"):
    import mcp
    from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
    from mcp.types import INVALID_PARAMS

MIN_START_SECONDS = 30.0


@asynccontextmanager
async def connect(name: str, timeout: float) -> AsyncIterator[list[Tool]]:
    """`name` is `mcp:COMMAND` or a URL."""
    server = _Server(name, max(timeout, MIN_START_SECONDS))
    try:
        try:
            async with asyncio.timeout(server.timeout):
                tools = await server.tools()
        except Exception as error:
            raise InputError(f"env.tools: cannot use the MCP server {name}: {one_line(error)}") from error
        if not tools:
            raise InputError(f"env.tools: the MCP server {name} has no tools")
        yield tools
    finally:
        await cancel(*server.holders)


class _Server:
    def __init__(self, name: str, timeout: float) -> None:
        self.name, self.timeout = name, timeout
        self.holders: list[asyncio.Task[None]] = []
        self._ready: asyncio.Future[mcp.Client | str] | None = None

    async def tools(self) -> list[Tool]:
        client, cursor = await self._client(), None
        tools: list[Tool] = []
        while True:
            page = await client.list_tools(cursor=cursor)
            tools += (
                Tool(schema(each.name, each.description or "", each.input_schema), partial(self._call, each.name))
                for each in page.tools
            )
            if not (cursor := page.next_cursor):
                return tools

    async def _call(self, name: str, arguments: str) -> str:
        try:
            given = json.loads(arguments or "{}")
            json.dumps(given, ensure_ascii=False, allow_nan=False).encode()  # what cannot be sent would end the stream
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, dict):
            raise ToolError("the arguments must be a JSON object")
        client = await self._client()
        used = self._ready
        try:
            result = await client.call_tool(name, given)
        except (ConnectionClosedError, SessionNotFoundError):
            # The call is not made again: it may have had its effect, or be what ended the server.
            if used is not None and used is self._ready:
                self._ready = None
                self.holders[-1].cancel()
            raise
        except MCPError as error:
            if error.code != INVALID_PARAMS:
                raise
            raise ToolError(error.message) from None
        text = "\n".join(map(_text, result.content))
        if result.is_error:
            raise ToolError(text)
        return text if result.content or result.structured_content is None else json.dumps(result.structured_content)

    async def _client(self) -> mcp.Client:
        if self._ready is None:
            self._ready = asyncio.get_running_loop().create_future()
            self.holders = [holder for holder in self.holders if not holder.done()]
            self.holders.append(asyncio.create_task(self._hold(self._ready)))
        client = await asyncio.shield(self._ready)
        if isinstance(client, str):
            raise HeadraceError(client)
        return client

    async def _hold(self, ready: asyncio.Future[mcp.Client | str]) -> None:
        """A client must be entered and left by one task, and that cannot be an episode's."""
        try:
            async with asyncio.timeout(self.timeout) as starting, self._new_client() as client:
                starting.reschedule(None)
                ready.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            if not ready.done():
                ready.set_result(one_line(cause))
        finally:
            if self._ready is ready:
                self._ready = None

    def _new_client(self) -> mcp.Client:
        if not self.name.startswith("mcp:"):
            return mcp.Client(self.name, keep_open_on_network_error=True)
        if not (words := shlex.split(self.name.removeprefix("mcp:"))):
            raise HeadraceError("the command is empty")
        return mcp.Client(mcp.StdioServerParameters(command=words[0], args=words[1:], env=dict(os.environ)))


def _text(block: Any) -> str:
    return str(getattr(getattr(block, "resource", block), "text", f"[{block.type} left out]"))
