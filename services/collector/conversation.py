"""One episode's tokens. What the model sampled is never encoded again."""

import json
import math
import secrets
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from headrace import chat_wire
from headrace.agent_config import AgentConfig
from headrace.chat import NO_ROOM, SCORED, Ending, Message, OutOfContext, Reply, Status, ToolSchema
from headrace.group import Member, Tokens
from headrace.llm import tool_calls
from headrace.services.collector.kv_cache import Context
from headrace.services.collector.sampler import Party, Sampler
from headrace.v1.chat_pb2 import Turn
from headrace.v1.play_pb2 import Episode

_MAX_TOKEN_CHARACTERS = 32  # on average: a text longer than that allows is refused without being encoded
_MAX_REWARD = 1e30
_MARK = secrets.token_hex(16)


class Conversation:
    def __init__(self, config: AgentConfig, sampler: Sampler, party: Party, member: int) -> None:
        self._config, self._sampler, self._party, self._member = config, sampler, party, member
        self._format, self._context = sampler.format, Context()
        self._sequences: list[Tokens] = []
        self._text = ""  # what the last sequence says, without its final stop token
        self._replies: dict[int, tuple[Any, str]] = {}  # by place in the messages: how to know it, and its whole text
        self._messages: list[Message] = []  # and as what messages
        self._limit: Status | None = None
        self._longest = 0
        self.turns = 0

    async def reply(self, turn: Turn, on_text: Callable[[str], object] = lambda text: None) -> Reply:
        """Raises `OutOfContext` or `InputError`. Unless it returns, it leaves no trace."""
        settings = self._config.sampler
        if self.turns >= self._config.agent.max_turns:
            raise self._refusal("out_of_turns", f"agent.max_turns ({self.turns})")
        too_long = f"sampler.context_tokens ({settings.context_tokens})"
        if max(turn.ByteSize() / _MAX_TOKEN_CHARACTERS, len(turn.messages)) > settings.context_tokens:
            raise self._refusal("out_of_context", too_long)
        messages, tools = chat_wire.read_turn(turn)
        shown = [self._as_sampled(*numbered) for numbered in enumerate(messages)]
        text = self._format.render(shown, tools)
        sequence, given = self._continue(text, shown, tools)
        prompt = sequence.token + given
        asked, room = min(turn.max_tokens or math.inf, settings.turn_tokens), settings.context_tokens - len(prompt)
        if room < 1 or not prompt:
            raise self._refusal("out_of_context", too_long)

        drawn, said, stopped = await self._draw(turn, text, prompt, int(min(asked, room)), on_text)
        answer, reasoning = self._format.without_reasoning(text, said)
        content, calls = tool_calls.read(answer, self._format.bare_calls) if tools else (answer, ())
        cut_short = not stopped and drawn.token[-1] not in self._format.stops
        reply = Reply(content, calls, cut_short, len(prompt), len(drawn.token), reasoning)

        if not sequence.token:
            self._sequences.append(sequence)
        sequence.add(given)
        sequence.extend(drawn)
        whole = self._format.decode(drawn.token) if stopped else said
        self._text = text + self._format.seal(whole)
        self._messages = [*shown, {"role": "assistant", "content": whole}]
        self._replies[len(messages)] = _signature(reply.message()), said
        self._limit = "out_of_context" if cut_short and room < asked else None
        self._longest, self.turns = max(self._longest, len(drawn.token)), self.turns + 1
        return reply

    def close(self, ending: Ending) -> Ending:
        """Frees the cache, and returns the ending as the run books it."""
        self._sampler.forget(self._context)
        if ending.status not in SCORED:
            return replace(ending, reward=0.0, success=None, cause=ending.cause or "no cause was given")
        if not abs(ending.reward) <= _MAX_REWARD:
            return Ending("failed", cause="the reward is not a finite number")
        if not self.turns:
            return Ending("failed", cause=NO_ROOM if self._limit else "no turn was taken")
        return replace(ending, status=self._limit or ending.status, cause="")

    def member(self, reward: float) -> Member:
        return Member(self._sequences, reward, self.turns, self._longest)

    def record(self, ending: Ending) -> Episode:
        status = chat_wire.status_code(ending.status)
        return Episode(
            total_reward=ending.reward, steps=self.turns, success=ending.success, status=status, cause=ending.cause
        )

    def transcript(self, ending: Ending) -> str:
        """Just what the model saw and said."""
        outcome = f"reward {ending.reward:g}" if ending.status in SCORED else ending.cause
        title = f"=== group {self._party.number}, member {self._member}: {ending.status}, {outcome}"
        texts = [self._format.decode(sequence.token, special=True) for sequence in self._sequences]
        return "\n".join(filter(None, [title, "\n--- rewritten as\n".join(texts), ending.detail]))

    def _refusal(self, status: Status, limit: str) -> OutOfContext:
        self._limit = status
        return OutOfContext(f"the episode has reached {limit}")

    def _as_sampled(self, place: int, message: Message) -> Message:
        """One of our own replies goes back in as it was written, and not as the template would write its calls."""
        signature, said = self._replies.get(place, (None, ""))
        return {"role": "assistant", "content": said} if signature and signature == _signature(message) else message

    def _continue(self, text: str, messages: list[Message], tools: list[ToolSchema]) -> tuple[Tokens, list[int]]:
        """The sequence that the text continues, or else a new one, and the tokens that it adds."""
        known = len(self._messages)
        if self._sequences and text.startswith(self._text):
            added = text[len(self._text) :]
        elif self._sequences and messages[:known] == self._messages and _gist(text).startswith(_gist(self._text)):
            # The template has only trimmed a reply, or left out an empty thought, which is not worth a new sequence.
            marked = [*messages[: known - 1], {"role": "assistant", "content": _MARK}, *messages[known:]]
            added = self._format.render(marked, tools).partition(_MARK)[2]
        else:
            return Tokens(), self._format.encode(text)
        sequence = self._sequences[-1]
        if sequence.token[-1] in self._format.stops:
            added = self._format.without_stop(added)
        return sequence, self._format.encode(added, continues=True)

    async def _draw(
        self, turn: Turn, asked: str, prompt: list[int], max_tokens: int, on_text: Callable[[str], object]
    ) -> tuple[Tokens, str, bool]:
        """The sampled tokens, their text, and whether one of the turn's stop strings ended them."""
        key = self._config.seed, self._party.number, self._member, self.turns
        drawn, shown = Tokens(), 0
        async with aclosing(self._sampler.generate(self._party, self._context, prompt, max_tokens, key)) as pieces:
            async for piece in pieces:
                before = len(drawn.token)
                drawn.add(*piece)
                if not (turn.stream or turn.stop):
                    continue
                text = self._said(drawn.token)
                if any(stop in text for stop in turn.stop):
                    ends = range(before + 1, len(drawn.token) + 1)
                    drawn.cut(next(n for n in ends if any(s in self._said(drawn.token[:n]) for s in turn.stop)))
                    text = self._said(drawn.token)
                    return drawn, text[: min(text.find(stop) for stop in turn.stop if stop in text)], True
                if (
                    turn.stream
                    and len(certain := self._certain(self._format.without_reasoning(asked, text)[0], turn)) > shown
                ):
                    on_text(certain[shown:])
                    shown = len(certain)
        return drawn, self._said(drawn.token), False

    def _said(self, tokens: Sequence[int]) -> str:
        return self._format.decode(tokens[:-1] if tokens[-1] in self._format.stops else tokens)

    def _certain(self, text: str, turn: Turn) -> str:
        """As much of an unfinished reply as is sure to be in its content."""
        markers = list(turn.stop)
        if turn.tools:
            if self._format.bare_calls and text.lstrip()[:1] in "{":
                return ""
            text = text.partition(tool_calls.OPENING)[0]
            markers.append(tool_calls.OPENING)
        text = text.rstrip("\ufffd")  # the rest of a character may be in the next token
        begun = (
            n for marker in markers for n in range(1, min(len(marker), len(text) + 1)) if text.endswith(marker[:n])
        )
        return text[: len(text) - max(begun, default=0)].rstrip()


def _gist(text: str) -> str:
    return "".join(text.split()).replace("<think></think>", "")


def _signature(message: Message) -> Any:
    """What stays the same when a client stores a reply and sends it back."""
    calls = [call["function"] for call in tool_calls.with_objects(message).get("tool_calls", ())]
    return message["role"], message["content"].strip(), json.dumps(calls, sort_keys=True) if calls else ""
