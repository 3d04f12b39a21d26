"""The words that agents, the wire and the sampler share."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Message: TypeAlias = dict[str, Any]
"""As in OpenAI's chat API: `role`, `content`, and maybe `tool_calls` or `tool_call_id`."""

ToolSchema: TypeAlias = dict[str, Any]
"""As in OpenAI's chat API: {"type": "function", "function": {"name", "description", "parameters"}}."""

Task: TypeAlias = dict[str, Any]
"""JSON values. Every task has a `seed`; most have a `prompt` and an `answer`."""

Status: TypeAlias = Literal["done", "out_of_turns", "out_of_context", "timed_out", "failed", "cancelled"]
SCORED: tuple[Status, ...] = "done", "out_of_turns", "out_of_context"
"""How an episode ends when its reward says something about the model."""
NO_TASK = "its task could not be made"
NO_ROOM = "the prompt does not fit sampler.context_tokens"


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object."""
    error: str = ""
    """Why the call could not be read. If set, `name` and `arguments` are empty."""


@dataclass(frozen=True)
class Reply:
    """One turn of the model."""

    content: str
    """The text, without the reasoning and the tool calls."""
    tool_calls: tuple[ToolCall, ...] = ()
    cut_short: bool = False
    """Whether it reached its limit of tokens."""
    prompt_tokens: int = 0
    reply_tokens: int = 0
    reasoning: str = ""
    """What a model whose template knows `<think>` wrote in there."""

    def message(self) -> Message:
        """What to add to the conversation. The next turn then continues from the very tokens that were sampled."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True)
class Ending:
    """How an episode ended."""

    status: Status
    reward: float = 0.0
    success: bool | None = None
    cause: str = ""
    """Of an episode that is not scored: a few words that are the same each time, to count by."""
    detail: str = ""
    """The rest of the story, for the transcript."""


class OutOfContext(Exception):
    """The conversation leaves no room for a reply."""
