"""Turns a run's config into tasks and a way to play them."""

import inspect
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace import plugins
from headrace.agents import rewards
from headrace.agents.blocking import interrupting
from headrace.agents.calculator import calculator
from headrace.agents.chat_agents import ModelAgent, ToolAgent
from headrace.agents.environments import PerEpisode, TaskEnvironment, ToolEnvironment
from headrace.agents.episode import Ask, run_episode
from headrace.agents.protocols import Agent, Environment
from headrace.agents.tasks import Tasks
from headrace.agents.tools import from_function
from headrace.agents.user_code import Fault, call, on_thread
from headrace.chat import Ending, Task
from headrace.errors import HeadraceError, InputError, one_line

if TYPE_CHECKING:
    from headrace.agent_config import AgentConfig, TextEnv

_URLS = "http://", "https://", "ws://", "wss://"


@dataclass(frozen=True)
class World:
    config: "AgentConfig"
    tasks: Tasks
    make_environment: Callable[[Task], Environment]
    make_agent: Callable[[], Agent] | None

    @property
    def held_out_count(self) -> int | None:
        return self.tasks.held_out_count

    async def task(self, number: int, held_out: bool = False) -> Task:
        return await self.tasks.task(number, held_out)

    async def play(self, task: Task, ask: Ask) -> Ending:
        agent = self.config.agent
        return await run_episode(
            self.make_environment,
            self.make_agent,
            task,
            ask,
            max_turns=agent.max_turns,
            step_timeout=self.config.env.step_timeout,
            system=agent.system,
        )


@asynccontextmanager
async def open_world(config: "AgentConfig", training: bool = True) -> AsyncIterator[World]:
    """Checks all that the config names, and holds the connections that episodes share."""
    make_agent = _agent(config.agent.id, config.agent.kwargs)
    tasks = await on_thread(partial(Tasks, config, training))
    async with AsyncExitStack() as stack:
        make_environment = await _environment(config.env, tasks, stack)
        # At half the limit, or the calls that were held up meanwhile would all time out.
        stack.enter_context(interrupting(config.env.step_timeout / 2))
        yield World(config, tasks, make_environment, make_agent)


def _agent(name: str | None, kwargs: Mapping[str, Any]) -> Callable[[], Agent] | None:
    if name is None and not kwargs:
        return None
    factory = _named("agent.id", name or "model", {"model": ModelAgent, "tool": ToolAgent})
    _has_methods("agent.id", factory, "observe", "act")
    return _bound("agent.kwargs", factory, 0, kwargs)


async def _environment(env: "TextEnv", tasks: Tasks, stack: AsyncExitStack) -> Callable[[Task], Environment]:
    name = env.id or ("tools" if env.tools else "task")
    factory = {"task": TaskEnvironment, "tools": ToolEnvironment}.get(name) or _own_class(name)
    if factory is None:
        if env.tools or env.reward:
            raise InputError(f"env.{'tools' if env.tools else 'reward'} does not apply to {name}, which has its own")
        if name.startswith(_URLS):
            from headrace.agents import openenv

            return await stack.enter_async_context(openenv.connect(name, env.kwargs, env.step_timeout))
        from headrace.agents import gym_text

        return gym_text.factory(name, env.kwargs)

    _has_methods("env.id", factory, "reset", "step")
    given: dict[str, Any] = {}
    if env.tools:
        _bound("env.tools", factory, 1, {**env.kwargs, "tools": ()})
        given["tools"] = await _tools(env, stack)
    if env.reward:
        reward = _named("env.reward", env.reward, {"exact": rewards.exact, "number": rewards.number})
        given["reward"] = _bound("env.reward", reward, 2, {})
        _bound("env.reward", factory, 1, {**env.kwargs, **given})
    elif tasks.verifier and "reward" in inspect.signature(factory).parameters:
        given["reward"] = tasks.verifier
    make = _bound("env.kwargs", factory, 1, {**env.kwargs, **given})
    if preflight := getattr(factory, "preflight", None):
        try:
            await call("preflight", preflight)
        except Fault as fault:
            raise InputError(f"env.id: {one_line(fault.__cause__ or fault)}") from fault
    return make


def _own_class(name: str) -> Any:
    """What `module:Class` names. None for a URL, or for what Gymnasium makes."""
    module, _, attribute = name.rpartition(":")
    if name.startswith(_URLS) or not module or not attribute.isidentifier():
        return None
    import gymnasium

    found = getattr(plugins.load(module, "env.id"), attribute, None)
    return None if not callable(found) or (inspect.isclass(found) and issubclass(found, gymnasium.Env)) else found


async def _tools(env: "TextEnv", stack: AsyncExitStack) -> list[Any]:
    tools: list[Any] = []
    for name in env.tools:
        if name == "sandbox":
            from headrace.agents.boxes import Limits
            from headrace.agents.sandbox import Sandbox

            # A command that runs too long is the model's doing, and must end before the step's time does.
            limits = Limits(seconds=min(Limits.seconds, env.step_timeout / 2))
            try:
                await Sandbox.preflight()
            except HeadraceError as error:
                raise InputError(f"env.tools: {error}") from None
            tools.append(PerEpisode(partial(Sandbox, limits)))
        elif name.startswith(("mcp:", *_URLS)):
            from headrace.agents import mcp_tools

            tools += await stack.enter_async_context(mcp_tools.connect(name, env.step_timeout))
        else:
            function = _named("env.tools", name, {"calculator": calculator, "sandbox": None, "mcp:COMMAND": None})
            try:
                tools.append(from_function(function))
            except HeadraceError:
                raise
            except Exception as error:
                raise InputError(f"env.tools: {name} cannot be a tool: {one_line(error)}") from error
    try:
        ToolEnvironment({}, tools)
    except ValueError as error:
        raise InputError(f"env.tools: {error}") from None
    return tools


def _named(key: str, name: str, built_in: Mapping[str, Any]) -> Any:
    if name in built_in:
        return built_in[name]
    if ":" not in name:
        raise InputError(f"{key}: {name!r} is not one of {', '.join(built_in)}, or an import path as `module:name`")
    if not callable(found := plugins.load(name, key)):
        raise InputError(f"{key}: {name} is not a function or a class")
    return found


def _has_methods(key: str, factory: Any, *methods: str) -> None:
    if inspect.isclass(factory) and (missing := [name for name in methods if not hasattr(factory, name)]):
        raise InputError(f"{key}: {factory.__name__} has no method {missing[0]}")


def _bound(key: str, function: Any, positional: int, kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """The function with its keyword arguments, once it is known to take them after so many positional ones."""
    try:
        inspect.signature(function).bind(*[None] * positional, **kwargs)
    except TypeError as error:
        raise InputError(f"{key}: cannot call {getattr(function, '__name__', function)}: {error}") from None
    return partial(function, **kwargs) if kwargs else function
