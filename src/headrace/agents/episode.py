"""Plays one episode, so that whatever its environment or agent does costs nothing but that episode."""

import asyncio
import math
import reprlib
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any, TypeAlias

from headrace.agents import checks
from headrace.agents.chat_agents import ModelAgent, ToolAgent
from headrace.agents.protocols import Agent, Environment
from headrace.agents.user_code import GRACE_SECONDS, Fault, call
from headrace.chat import SCORED, Ending, Message, OutOfContext, Reply, Status, Task, ToolSchema

Ask: TypeAlias = Callable[[list[Message], list[ToolSchema]], Awaitable[Reply]]

MAX_DETAIL = 8000

restart_clock: ContextVar[Callable[[], None]] = ContextVar("restart_clock", default=lambda: None)
"""Gives the running call its whole `step_timeout` again, for an environment that is queueing and not stuck."""

_MAKING, _CLOSING = "environment constructor", "close"
_running: set[asyncio.Task[None]] = set()


async def run_episode(
    make_environment: Callable[[Task], Environment],
    make_agent: Callable[[], Agent] | None,
    task: Task,
    ask: Ask,
    *,
    max_turns: int,
    step_timeout: float,
    system: str | None = None,
) -> Ending:
    """Plays the task to its end, and closes the environment.

    Without `make_agent`, the agent is a `ToolAgent` if the environment has tools, or else a `ModelAgent`. `system`
    begins a conversation that has no system message of its own. Each call of the environment or the agent gets
    `step_timeout` seconds. What `ask` raises, other than `OutOfContext`, is raised here.
    """
    episode = _Episode(ask, step_timeout)
    # A task apart lets the clock be watched from outside, with no timer for each call.
    life = _start(episode.live(episode.play(make_environment, make_agent, task, max_turns, system)))
    try:
        if not await episode.watch(life):
            episode.time_out()
    finally:
        if not life.done():
            await episode.stop(life)
    if episode.error is not None:
        raise episode.error
    assert episode.ending is not None
    return episode.ending


def _start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


class _Episode:
    def __init__(self, ask: Ask, step_timeout: float) -> None:
        self.ask, self.step_timeout = ask, step_timeout
        self.environment: Any = None
        self.begin(_MAKING)
        self.stopped = False
        self.action: Any = None
        self.checked: list[Message] = []
        self.reward = 0.0
        self.success: bool | None = None
        self.ending: Ending | None = None
        self.error: BaseException | None = None

    async def play(
        self,
        make_environment: Callable[[Task], Environment],
        make_agent: Callable[[], Agent] | None,
        task: Task,
        max_turns: int,
        system: str | None,
    ) -> Status:
        self.environment = await call(_MAKING, make_environment, _copy(task))
        observation = await self.call("reset", _attribute(self.environment, "reset"))
        tools = checks.tools(_attribute(self.environment, "tools", None) or [])
        agent = await self.call("agent constructor", make_agent or (ToolAgent if tools else ModelAgent))
        step, observe, act = (
            _attribute(self.environment, "step"),
            _attribute(agent, "observe"),
            _attribute(agent, "act"),
        )
        for _ in range(max_turns):
            await self.call("observe", observe, observation)
            messages = self.conversation(_attribute(agent, "messages"), system)
            self.doing, self.deadline = "ask", math.inf
            try:
                reply = await self.ask(messages, tools)
            except OutOfContext:
                return "out_of_context"
            self.action = await self.call("act", act, reply)
            observation, reward, done, success = checks.outcome(await self.call("step", step, self.action))
            self.reward += reward
            if success is not None:
                self.success = success
            if done:
                return "done"
        return "out_of_turns"

    def begin(self, what: str) -> None:
        self.doing, self.deadline = what, time.monotonic() + self.step_timeout

    async def call(self, what: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self.stopped:
            self.begin(what)
            result = await call(what, function, *arguments)
        if self.stopped:  # the function may have swallowed its cancellation
            raise asyncio.CancelledError
        return result

    def conversation(self, messages: Any, system: str | None) -> list[Message]:
        """A copy of the agent's messages, with those that are new checked."""
        if not isinstance(messages, list) or not messages:
            raise checks.nonsense("agent has no list of messages", messages)
        for index, message in enumerate(messages):
            if index >= len(self.checked) or message is not self.checked[index]:
                checks.message(message)
        self.checked = messages.copy()
        if system is None or messages[0]["role"] == "system":
            return messages.copy()
        return [{"role": "system", "content": system}, *messages]

    async def live(self, play: Awaitable[Status]) -> None:
        restart_clock.set(lambda: self.begin(self.doing))
        try:
            self.end(Ending(await play, self.reward, self.success))
        except Fault as fault:
            self.fail(fault)
        except GeneratorExit:
            raise
        except BaseException as error:
            if not self.stopped:
                self.error = error
        await self.close()

    async def close(self) -> None:
        if self.doing == _CLOSING:
            return
        self.begin(_CLOSING)
        try:
            if close := _attribute(self.environment, "close", None):
                await call(_CLOSING, close)
        except Fault as fault:
            self.fail(fault)

    async def watch(self, life: asyncio.Task[None]) -> bool:
        """Waits until the task ends (True), or a call outlasts its deadline (False)."""
        while not life.done() and (left := self.deadline - time.monotonic()) > 0:
            await asyncio.wait([life], timeout=min(left, self.step_timeout))
        return life.done()

    async def stop(self, life: asyncio.Task[None]) -> None:
        """Ends the episode early, and closes its environment."""
        self.stopped = True
        # To interrupt either of these would leave something open, so they get the rest of their time.
        if self.doing in (_MAKING, _CLOSING) and await self.watch(life):
            return
        life.cancel()
        await asyncio.wait([life], timeout=2 * GRACE_SECONDS)
        if self.doing != _CLOSING:  # stuck in a call that ignores cancellation
            self.begin(self.doing)
            life = _start(self.close())
        await self.watch(life)
        life.cancel()

    def end(self, ending: Ending) -> None:
        """The first fault is the one that is reported."""
        if self.ending is None or self.ending.status in SCORED:
            self.ending = ending

    def time_out(self) -> None:
        detail = f"no result in {self.step_timeout:g} s; the last action was {reprlib.repr(self.action)}"
        self.end(Ending("timed_out", cause=f"{self.doing} timed out", detail=detail))

    def fail(self, fault: Fault) -> None:
        detail = "".join(traceback.format_exception(fault.__cause__)) if fault.__cause__ else fault.detail
        self.end(Ending("failed", cause=fault.cause, detail=detail[-MAX_DETAIL:].encode(errors="replace").decode()))


def _attribute(owner: Any, name: str, *default: Any) -> Any:
    try:
        return getattr(owner, name, *default)
    except (Exception, SystemExit) as error:
        raise Fault(f"reading {name} raised {type(error).__name__}") from error


def _copy(value: Any) -> Any:
    """The episodes of a group share a task, and any of them may change it."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else value
