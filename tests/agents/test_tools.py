import asyncio
import threading
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.agents import ToolEnvironment, ToolError, rewards, run_episode
from headrace.agents.calculator import calculator
from headrace.agents.tools import MAX_RESULT, from_function
from headrace.chat import ToolCall


def search(query: str, limit: int = 2, order: Literal["new", "old"] = "new"):
    """Finds pages.

    Args:
        query: What to look for.
    """
    if query == "secret":
        raise ToolError("no")
    return {"page": [query] * limit, "long": "x" * 20_000}[query]


def run(make, ask):
    return asyncio.run(run_episode(make, None, {"prompt": "?", "answer": "a"}, ask, max_turns=4, step_timeout=30))


def searching(task):
    return ToolEnvironment(task, [search])


def test_the_schema_comes_from_the_signature_and_the_docstring():
    assert from_function(search).schema["function"] == {
        "name": "search",
        "description": "Finds pages.",
        "parameters": {
            "type": "object",
            "required": ["query"],
            "properties": {
                "query": {"type": "string", "description": "What to look for."},
                "limit": {"type": "integer", "default": 2},
                "order": {"type": "string", "enum": ["new", "old"], "default": "new"},
            },
        },
    }


def test_the_models_mistakes_go_back_to_it(script):
    wrong = ["{", "[]", '["page"]', "{}", '{"query": "\\ud800"}', {"query": "a", "more": 1}, {"query": "secret"}]
    calls = [ToolCall("x", "", "", "unreadable"), ("other", {}), *(("search", each) for each in wrong)]
    ask = script([*calls, ("search", {"query": "page"})], "a")
    assert run(searching, ask).success
    assert [result.startswith("Error:") for result in ask.results] == [True] * len(calls) + [False]
    assert ask.results[-1] == '["page", "page"]'


def test_a_tool_that_raises_fails_the_episode(script):
    assert run(searching, script([("search", {"query": "b"})] * 2)).cause == "tool search raised KeyError"


def test_a_long_result_is_cut(script):
    ask = script(("search", {"query": "long"}), "a")
    run(searching, ask)
    assert ask.results[0].count("x") == MAX_RESULT and "12000 characters left out" in ask.results[0]


def test_a_subclass_has_parallel_tools_and_a_score_of_its_own(script):
    class Meeting(ToolEnvironment):
        def __init__(self, task):
            super().__init__(task, [self.meet])
            self.barrier, self.met = threading.Barrier(3, timeout=20), []

        def meet(self, name: str):
            self.barrier.wait()
            self.met.append(name)
            return name

        def score(self, text):
            return len(self.met)

    ask = script([("meet", {"name": name}) for name in "abc"], "done")
    assert run(Meeting, ask).reward == 3
    assert ask.results == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("expression", "result"),
    [("6/3", "2"), ("1/4", "0.25"), (" 2^3*2\n", "16"), ("007+1.05", "8.05"), ("0.1+0.2", "0.3"), ("-2.0*0", "0")],
)
def test_calculator(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression", ["", "9**9**9", "1/0", "(-1)**.5", "abs(1)", "1e999", "(" * 240 + ")" * 240, "2(3)", "...", "1" * 501]
)
def test_calculator_refuses(expression):
    with pytest.raises(ToolError):
        calculator(expression)


@given(st.lists(st.sampled_from([*"0179+-*/%().e", "**", "999"])).map("".join))
def test_calculator_raises_nothing_else(expression):
    try:
        float(calculator(expression))
    except ToolError:
        return


@pytest.mark.parametrize(
    ("answer", "text", "right"),
    [
        (1234, "It is $1,234.00.", True),
        (3, "5-3", True),
        ("-3", "so x = -3", True),
        (3, "so x = -3", False),
        (3, "1,2,3", True),
        (0.5, "about .5", True),
        ("steps\n#### 72", "72 clips", True),
        (10**20, str(10**20 + 1), False),
        (0, "none", False),
    ],
)
def test_number_reward(answer, text, right):
    assert rewards.number({"answer": answer}, text) is right
