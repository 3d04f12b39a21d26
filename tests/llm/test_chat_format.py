import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_models import copy_of

from headrace.agent_config import Model
from headrace.chat import Reply, ToolCall
from headrace.errors import InputError
from headrace.llm import tool_calls
from headrace.llm.chat_format import ChatFormat

CHAT = ChatFormat(Model(id="headrace:calculator"))
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
NO_TOOLS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
TEXTS = st.lists(st.sampled_from(["<|end|>", "<|assistant|>", "<", "|>", "é", " ", "12"]) | st.text("ab\n{}")).map(
    "".join
)


@given(TEXTS)
def test_a_special_token_in_a_message_stays_text(text):
    tokens = CHAT.encode(CHAT.render([{"role": "tool", "content": text}]))
    assert CHAT.decode(tokens) == text
    assert tokens.count(CHAT.stops[0]) == 1


def test_a_template_without_tools_is_told_of_them_in_plain_messages(tmp_path):
    chat = ChatFormat(Model(id=copy_of("calculator", tmp_path, NO_TOOLS)))
    calls = Reply("hm", (ToolCall("1", "add", '{"a":1}'), ToolCall("2", "add", "{}"))).message()
    results = [{"role": "tool", "content": "3"}, {"role": "tool", "content": "4"}]
    system, _, said, answered, _ = chat.render([{"role": "user", "content": "q"}, calls, *results], TOOLS).split(
        "<|end|>"
    )
    assert system.startswith("<|system|>")
    assert json.dumps(TOOLS[0]["function"]) in system
    content, read = tool_calls.read(said.removeprefix("<|assistant|>"), chat.bare_calls)
    assert (content, [(call.name, call.arguments) for call in read]) == ("hm", [("add", '{"a": 1}'), ("add", "{}")])
    assert answered == "<|user|><tool_response>\n3\n</tool_response>\n<tool_response>\n4\n</tool_response>"


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('no') }}", "refused the messages.*no"),
        ("{% if", "malformed"),
    ],
)
def test_a_template_is_sandboxed_and_its_errors_are_named(template, named, tmp_path):
    with pytest.raises(InputError, match=named):
        ChatFormat(Model(id=copy_of("calculator", tmp_path, template)))


@pytest.mark.parametrize(
    ("text", "bare", "content", "calls"),
    [
        ("plain ", False, "plain ", []),
        ('ok\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>', False, "ok", [("f", '{"a": 1}')]),
        ('<tool_call>{"name": "f"}<tool_call>{"name": "g", "arguments": "{}"}', False, "", [("f", "{}"), ("g", "{}")]),
        ('{"name": "f", "parameters": {"a": 1}}', True, "", [("f", '{"a": 1}')]),
        ('{"answer": 1}', True, '{"answer": 1}', []),
    ],
)
def test_calls_are_read(text, bare, content, calls):
    before, read = tool_calls.read(text, bare)
    assert (before, [(call.name, call.arguments) for call in read]) == (content, calls)


@pytest.mark.parametrize(
    "call", ['{"name": "f"', "[1]", '{"name": 1}', '{"name": "f", "arguments": [1]}', '{"name": "\\ud800"}', "[" * 9999]
)
def test_a_malformed_call_has_an_error_for_the_model(call):
    (read,) = tool_calls.read(f"<tool_call>{call}</tool_call>", False)[1]
    assert (read.name, "tool call" in read.error) == ("", True)
