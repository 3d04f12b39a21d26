"""The environments that pose a task's prompt and score the answer."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from headrace.agents.protocols import Outcome
from headrace.agents.rewards import Reward, exact
from headrace.agents.tools import Tool, answer, from_function
from headrace.agents.user_code import call, inline
from headrace.chat import Task, ToolSchema


class PerEpisode(NamedTuple):
    """Stands, in a list of tools that episodes share, for a toolkit that each has to itself."""

    make: Callable[[], Any]


class TaskEnvironment:
    """One turn: the task's prompt, a reply, and its reward."""

    @inline
    def __init__(self, task: Task, reward: Reward = exact) -> None:
        self.task, self._reward = task, reward

    @inline
    def reset(self) -> Any:
        return self.task["prompt"]

    async def step(self, action: Any) -> Outcome:
        result = await call("reward", self.score, action)
        if isinstance(result, tuple) and len(result) == 2:
            return Outcome("", result[0], True, result[1])
        return Outcome("", result, True, bool(result) if isinstance(result, bool | np.bool_) else None)

    async def score(self, text: str) -> Any:
        """What a reward function returns. Override it, plain or async, to score by the episode's own state."""
        return await call("reward", self._reward, self.task, text)


class ToolEnvironment(TaskEnvironment):
    """Answers tool calls until the model gives its final answer, which is scored."""

    @inline
    def __init__(self, task: Task, tools: Iterable[Any] = (), reward: Reward = exact) -> None:
        super().__init__(task, reward)
        self.tools: list[ToolSchema] = []
        self._by_name: dict[str, Tool] = {}
        self._toolkits: list[Any] = []
        self.add_tools(*tools)

    def add_tools(self, *tools: Any) -> None:
        """Each is a typed function or method, or a toolkit: an object with `tools` and `close()`, such as a `Sandbox`.

        A toolkit is closed with the environment. Call this no later than `reset`.
        """
        for each in tools:
            if isinstance(each, PerEpisode):
                each = each.make()
            if hasattr(each, "tools"):
                self._toolkits.append(each)
                self.add_tools(*each.tools)
                continue
            tool = each if isinstance(each, Tool) else from_function(each)
            if self._by_name.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"two tools are named {tool.name}")
            self.tools.append(tool.schema)

    async def step(self, action: Any) -> Outcome:
        if isinstance(action, str):
            return await super().step(action)
        return Outcome(await answer(action, self._by_name))

    async def close(self) -> None:
        for toolkit in self._toolkits:
            await call("close", toolkit.close)
