"""With scripted replies, so that each case is sure to come up."""

import asyncio
import json

import pytest
from toy_models import config_of, copy_of

from headrace import chat_wire
from headrace.chat import NO_ROOM, Ending, OutOfContext
from headrace.errors import InputError
from headrace.llm.chat_format import ChatFormat
from headrace.services.collector.conversation import Conversation
from headrace.services.collector.sampler import Drawn, Party
from headrace.services.env_gateway.completions import Completion, Session

TOOLS = [{"type": "function", "function": {"name": "calculator"}}]
QUESTION = {"role": "user", "content": "What is 1 plus 2?"}
CALL = 'Hm.\n<tool_call>{"arguments":{"expression":"1+2"},   "name":"calculator"}</tool_call>'


class Scripted:
    """Spells each reply a character at a time, which is not how the tokenizer would."""

    def __init__(self, config, replies):
        self.format, self.replies, self.prompts = ChatFormat(config.model), iter(replies), []

    def spelled(self, text):
        return [token for character in text for token in self.format.encode(character)] + self.format.stops

    async def generate(self, party, context, prompt, max_tokens, key):
        self.prompts.append(prompt)
        for version, token in enumerate(self.spelled(next(self.replies))[:max_tokens]):
            yield Drawn([token], [-1.0], version)

    def forget(self, context):
        pass


class Talk:
    def __init__(self, *replies, **keys):
        config = config_of("calculator", **{"sampler__turn_tokens": 200, "sampler__context_tokens": 512} | keys)
        self.sampler, self.pieces = Scripted(config, replies), []
        self.conversation = Conversation(config, self.sampler, Party(0), 0)

    async def ask(self, messages, tools=TOOLS, on_text=None, **options):
        return await self.conversation.reply(chat_wire.write_turn(messages, tools, **options), self.pieces.append)

    def __call__(self, *messages, **options):
        return asyncio.run(self.ask(messages, **options))

    @property
    def sequences(self):
        return self.conversation.member(0).sequences


def test_the_next_turn_goes_on_from_the_sampled_tokens_even_if_a_client_rewrites_the_json():
    talk = Talk(CALL, "3")
    message = talk(QUESTION).message()
    assert (message["content"], json.loads(message["tool_calls"][0]["function"]["arguments"])) == (
        "Hm.",
        {"expression": "1+2"},
    )
    message["tool_calls"][0]["function"]["arguments"] = '{ "expression":"1+2" }'
    assert talk(QUESTION, message, {"role": "tool", "content": "3"}).content == "3"

    (sequence,), (first, second), encode = talk.sequences, talk.sampler.prompts, talk.sampler.format.encode
    assert second == first + talk.sampler.spelled(CALL) + encode("<|tool|>3<|end|><|assistant|>")
    sampled = [token for token, version in zip(sequence.token, sequence.version, strict=True) if version >= 0]
    assert sampled == talk.sampler.spelled(CALL) + talk.sampler.spelled("3")


def test_a_reply_that_is_cut_short_gets_its_end_from_the_template():
    talk = Talk("abcdef", "x")
    reply = talk(QUESTION, max_tokens=3)
    talk(QUESTION, reply.message(), QUESTION)
    (sequence,) = talk.sequences
    assert (reply.content, reply.cut_short) == ("abc", True)
    assert (sequence.token[reply.prompt_tokens + 3], sequence.version[reply.prompt_tokens + 3]) == (
        *talk.sampler.format.stops,
        -1,
    )


def test_a_client_or_a_template_that_rewrites_the_past_starts_a_new_sequence(tmp_path):
    talk = Talk("one", "two")
    talk(QUESTION)
    talk(QUESTION, {"role": "assistant", "content": "something else"}, QUESTION)
    assert len(talk.sequences) == 2

    forgetful = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    talk = Talk("<think>hm</think>one", "two", model__id=copy_of("calculator", tmp_path, forgetful))
    talk(QUESTION, talk(QUESTION, tools=[]).message(), QUESTION, tools=[])
    assert ["hm" in talk.sampler.format.decode(sequence.token) for sequence in talk.sequences] == [True, False]


@pytest.mark.parametrize(
    ("said", "stop", "content"),
    [("é <b> ü" + CALL, [], "é <b> üHm."), ("one EN two END three", ["END"], "one EN two ")],
)
def test_streamed_pieces_are_always_a_start_of_the_content(said, stop, content):
    talk = Talk(said)
    reply = talk(QUESTION, stream=True, stop=stop)
    assert (reply.content, reply.cut_short, "".join(talk.pieces)) == (content, False, content.rstrip())
    assert len(talk.pieces) > 3
    assert "three" not in talk.sampler.format.decode(talk.sequences[0].token)


def test_an_episode_that_outgrows_its_context_or_its_turns_ends_with_that_status():
    talk = Talk("a" * 100, sampler__context_tokens=40)
    reply = talk(QUESTION)
    assert reply.prompt_tokens + reply.reply_tokens == 40
    with pytest.raises(OutOfContext, match="context_tokens"):
        talk(QUESTION, reply.message(), QUESTION)
    assert talk.conversation.close(Ending("done", 0.5)) == Ending("out_of_context", 0.5)

    talk = Talk("a", agent__max_turns=1)
    with pytest.raises(OutOfContext, match="max_turns"):
        talk(QUESTION, talk(QUESTION).message(), QUESTION)
    assert talk.conversation.close(Ending("done", 1)).status == "out_of_turns"
    assert talk.conversation.close(Ending("done", float("nan"))).status == "failed"

    talk = Talk()
    with pytest.raises(OutOfContext):
        talk({"role": "user", "content": "x" * 10**7})
    assert talk.conversation.close(Ending("out_of_context")) == Ending("failed", cause=NO_ROOM)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "wizard", "content": ""},
        {"content": "x"},
        {"role": "user", "content": 3},
        {"role": "user", "content": [{"type": "image_url"}]},
    ],
)
def test_a_malformed_message_is_refused_and_leaves_no_trace(message):
    talk = Talk()
    with pytest.raises(InputError):
        talk(message)
    assert not talk.sequences


def test_a_session_tells_the_model_of_a_malformed_call_and_answers_a_retry_with_the_same_reply():
    talk = Talk("<tool_call>{oops</tool_call>", CALL, "3")

    async def harness():
        session, asked = Session(talk, "model"), Completion(messages=[QUESTION], tools=TOOLS)
        reply = await session.turn(asked, repeated=False).reply
        assert await session.turn(asked, repeated=True).reply is reply
        assert [call.name for call in reply.tool_calls] == ["calculator"]
        messages = [QUESTION, reply.message(), {"role": "tool", "content": "3"}]
        return await session.turn(Completion(messages=messages, tools=TOOLS), repeated=False).reply

    assert asyncio.run(harness()).content == "3"
    (sequence,) = talk.sequences
    assert "</tool_call>Error: the tool call is not valid JSON" in talk.sampler.format.decode(sequence.token)


THINKING = "{% for m in messages %}{{ m.content.split('</think>')[-1] | trim }}<|end|>{% endfor %}"


@pytest.mark.parametrize(("said", "opening"), [("down\n", ""), ("down", "<think>\n\n</think>\n")])
def test_a_template_that_only_trims_or_drops_an_empty_thought_keeps_the_sequence(said, opening, tmp_path):
    talk = Talk(*[said] * 3, model__id=copy_of("calculator", tmp_path, THINKING + opening + "{{ '' }}"))
    messages = [QUESTION]
    for _ in range(3):
        messages += [talk(*messages, tools=[]).message(), {"role": "user", "content": "go"}]
    (sequence,) = talk.sequences
    expected = f"{QUESTION['content']}<|end|>" + "go<|end|>".join([f"{opening}{said}<|end|>"] * 3)
    assert talk.sampler.format.decode(sequence.token, special=True) == expected


@pytest.mark.parametrize(
    ("said", "opening", "content", "reasoning"),
    [
        ("<think>\nhm\n</think>\n\n42", "", "42", "hm"),
        ("hm</think>42", "<think>", "42", "hm"),
        ("<think>" + CALL, "", "", CALL),
        ("42 <think>", "", "42 <think>", ""),
    ],
)
def test_reasoning_is_neither_the_answer_nor_a_call(said, opening, content, reasoning, tmp_path):
    talk = Talk(said, model__id=copy_of("calculator", tmp_path, THINKING + opening))
    reply = talk(QUESTION, stream=True)
    assert (reply.content, reply.reasoning, reply.tool_calls, "".join(talk.pieces)) == (content, reasoning, (), content)
