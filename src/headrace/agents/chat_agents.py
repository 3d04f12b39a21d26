"""The agents that come with Headrace."""

from typing import Any

from headrace.agents.checks import nonsense
from headrace.agents.user_code import inline
from headrace.chat import Message, Reply


class ModelAgent:
    """The reply's text is the action. An observation is the user's text, a message, or a list of messages."""

    @inline
    def __init__(self) -> None:
        self.messages: list[Message] = []

    @inline
    def observe(self, observation: Any) -> None:
        if isinstance(observation, str):
            observation = {"role": "user", "content": observation}
        messages = observation if isinstance(observation, list | tuple) else [observation]
        if not all(isinstance(message, dict) and "role" in message for message in messages):
            raise nonsense("observation is not text or messages", observation)
        self.messages += messages

    @inline
    def act(self, reply: Reply) -> Any:
        self.messages.append(reply.message())
        return reply.content


class ToolAgent(ModelAgent):
    """The action is the reply's list of `ToolCall`. A reply with none is the final answer, as text."""

    @inline
    def act(self, reply: Reply) -> Any:
        text = super().act(reply)
        return list(reply.tool_calls) or text
