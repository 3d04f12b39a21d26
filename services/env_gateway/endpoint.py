"""The OpenAI-compatible endpoint: a session is one episode, with a base URL of its own."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from headrace import rpc, serving
from headrace.agent_config import AgentConfig
from headrace.agents.tasks import Tasks
from headrace.chat import NO_TASK, Ending, OutOfContext
from headrace.chat_link import Link
from headrace.errors import HeadraceError, InputError, one_line
from headrace.run_feed import RunFeed
from headrace.services.env_gateway import completions
from headrace.services.env_gateway.completions import Completion, Session
from headrace.waiting import Latest, first

MAX_SESSIONS = 16_384
MAX_BODY_BYTES = 16 * 2**20
_SWEEP_SECONDS = 5.0


class _Report(BaseModel, extra="forbid"):
    reward: float | None = Field(None, allow_inf_nan=False)
    success: bool | None = None
    error: str | None = Field(None, min_length=1)


class _Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


_ENDED = partial(_Refusal, 410, "the run has ended", "run_ended")


class Endpoint:
    def __init__(self, feed: RunFeed, authorised: Callable[[str], bool], draining: asyncio.Event) -> None:
        self._feed, self._authorised, self._draining = feed, authorised, draining
        self._run: Latest[tuple[AgentConfig, Tasks, Link]] = Latest()
        self._sessions: dict[str, Session] = {}
        self._opening = 0

    async def listen(self, address: str) -> None:
        """Until the gateway drains, and the open sessions have had a little time to finish."""
        application = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        application.router.add_post("/sessions", self._open)
        application.router.add_post("/sessions/{session}/reward", self._reward)
        application.router.add_post("/sessions/{session}/v1/chat/completions", self._complete)
        application.router.add_get("/sessions/{session}/v1/models", self._models)
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            host, _, port = address.rpartition(":")
            try:
                await web.TCPSite(runner, host.strip("[]"), int(port), backlog=1024).start()
            except (OSError, ValueError, OverflowError):
                raise InputError(f"cannot listen on {address}: it is in use, or is not HOST:PORT") from None
            await self._draining.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(serving.DRAIN_SECONDS):
                    while self._sessions and not self._feed.ended:  # noqa: ASYNC110
                        await asyncio.sleep(0.05)
        finally:
            await runner.cleanup()

    async def serve(self, config: AgentConfig, tasks: Tasks, collector: grpc.aio.Channel) -> None:
        """Takes sessions for this run until it ends."""
        link = Link(collector)

        async def sweep() -> None:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                oldest = time.monotonic() - config.env.group_timeout
                for name in [name for name, session in self._sessions.items() if session.heard < oldest]:
                    self._sessions.pop(name).episode.finish(Ending("timed_out", cause="no reward was reported"))

        self._run.set((config, tasks, link))
        try:
            await first(link.run(), sweep())
        finally:
            self._run.set(None)
            self._sessions.clear()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
        try:
            if "Origin" in request.headers:  # or any page that the user visits could feed the run
                raise _Refusal(403, "requests from a browser are refused")
            if not self._authorised(request.headers.get("Authorization", "")):
                raise _Refusal(401, "the token is missing or wrong: give the gateway's HEADRACE_TOKEN as the API key")
            return await handler(request)
        except (_Refusal, HeadraceError, OutOfContext, ValidationError, web.HTTPException) as error:
            status, body = self._explain(error)
            return web.json_response(body, status=status, headers={"x-should-retry": str(status in (429, 503)).lower()})

    def _explain(self, error: Exception) -> tuple[int, dict[str, Any]]:
        """The status, and a body in the form of OpenAI's errors."""
        status, message, code = 400, str(error), None
        match error:
            case _Refusal():
                status, code = error.status, error.code
            case web.HTTPNotFound():
                status, message = 404, "no such path: POST /sessions, and use the base_url that it gives"
            case web.HTTPException():
                status, message = error.status, error.text or error.reason
            case ValidationError():
                problem = error.errors()[0]
                message = f"{'.'.join(map(str, problem['loc'])) or 'the body'}: {problem['msg']}"
            case OutOfContext():
                code = "context_length_exceeded"
            case rpc.StatusError():
                status = 503
        kind = "invalid_request_error" if status < 500 else "server_error"
        return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}

    async def _open(self, request: web.Request) -> web.Response:
        if len(self._sessions) + self._opening >= MAX_SESSIONS:
            raise _Refusal(429, f"a gateway holds {MAX_SESSIONS:,} sessions: report a reward for each one that ends")

        async def refuse() -> None:
            run = await self._feed.get(lambda run: run.ended or not isinstance(run.config, AgentConfig))
            raise _ENDED() if run.ended else InputError("this run trains a control policy, and not a language model")

        async def start() -> web.Response:
            config, tasks, link = await self._run.get()
            while True:
                episode, ending = await link.episode(), Ending("cancelled")
                try:
                    task, name = await tasks.task(episode.group), secrets.token_urlsafe(16)
                    self._sessions[name] = Session(episode, config.model.id)
                except BaseException as error:
                    failed = isinstance(error, HeadraceError)
                    episode.finish(Ending("failed", cause=NO_TASK, detail=one_line(error)) if failed else ending)
                    if failed:
                        continue
                    raise
                url = str(request.url.origin() / "sessions" / name)
                place = {"base_url": f"{url}/v1", "reward_url": f"{url}/reward"}
                return web.json_response(place | {"task": task, "group": episode.group, "member": episode.member})

        self._opening += 1
        try:
            response: web.Response = await first(start(), refuse(), serving.until_draining(self._draining))
        finally:
            self._opening -= 1
        return response

    def _session(self, request: web.Request) -> Session:
        if session := self._sessions.get(request.match_info["session"]):
            session.heard = time.monotonic()
            return session
        if self._feed.ended:
            raise _ENDED()
        raise _Refusal(404, "no such session: it has had its reward, or was silent for env.group_timeout")

    async def _reward(self, request: web.Request) -> web.Response:
        report, session = _Report.model_validate_json(await request.read()), self._session(request)
        if (report.reward is None) == (report.error is None):
            raise InputError("give either a reward, or an error if the episode should not be scored")
        del self._sessions[request.match_info["session"]]
        episode = session.episode
        episode.finish(
            Ending("failed" if report.error else "done", report.reward or 0, report.success, report.error or "")
        )
        return web.json_response({"cancelled": episode.cancelled.result() if episode.cancelled.done() else None})

    async def _models(self, request: web.Request) -> web.Response:
        model = {"id": self._session(request).model, "object": "model", "created": 0, "owned_by": "headrace"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        session, asked = self._session(request), Completion.model_validate_json(await request.read())
        turn = session.turn(asked, repeated=request.headers.get("x-stainless-retry-count", "0") != "0")
        if not asked.stream:
            return web.json_response(completions.whole(turn, await asyncio.shield(turn.reply)))

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        try:
            async for chunk in completions.chunks(turn):
                await response.prepare(request)  # only now, so that a refusal still gets its own status
                await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        except (HeadraceError, OutOfContext) as error:
            if not response.prepared:
                raise
            await response.write(f"data: {json.dumps(self._explain(error)[1])}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response
