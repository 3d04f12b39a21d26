"""What an environment and an agent are. Each of their methods may be plain or async."""

from collections.abc import Awaitable
from typing import Any, NamedTuple, Protocol

from headrace.chat import Message, Reply


class Outcome(NamedTuple):
    """What a step led to. An episode's reward is the sum over its steps."""

    observation: Any
    reward: float = 0.0
    done: bool = False
    success: bool | None = None


class Environment(Protocol):
    """One episode's world, made as `cls(task, **env.kwargs)`.

    It may also have `close()`, which always runs, and `tools`, a list of `ToolSchema` that is read after `reset`.
    Its class may have a static or class method `preflight()`, which raises at the start of a run that cannot work.
    """

    def reset(self) -> Any:
        """The first observation."""

    def step(self, action: Any) -> Outcome | tuple[Any, ...] | Awaitable[Outcome | tuple[Any, ...]]: ...


class Agent(Protocol):
    """Turns one episode's observations into messages, and the model's replies into actions."""

    messages: list[Message]
    """The conversation that the model continues."""

    def observe(self, observation: Any) -> Awaitable[None] | None: ...

    def act(self, reply: Reply) -> Any:
        """The action that a reply stands for. Add `reply.message()` to `messages` unchanged."""
