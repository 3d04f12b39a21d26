"""Questions on numbers, and the careless episodes that the `calculator` preset's model starts from."""

import json
import random
import re

from headrace.agents import inline
from headrace.agents.calculator import calculator
from headrace.chat import Message, Reply, Task, ToolCall, ToolSchema

TOOLS: list[ToolSchema] = [{"type": "function", "function": {"name": "calculator"}}]
_SIGNS = {"plus": "+", "minus": "-", "times": "*"}


def _steps(chance: random.Random) -> tuple[int, list[tuple[str, int]]]:
    count = chance.choice([1, 2, 2, 2, 3, 3])
    return chance.randrange(10, 1000), [(chance.choice(list(_SIGNS)), chance.randrange(2, 100)) for _ in range(count)]


def _prompt(first: int, steps: list[tuple[str, int]]) -> str:
    return f"What is {first} {', then '.join(f'{word} {number}' for word, number in steps)}?"


@inline
def question(seed: int) -> Task:
    """Such as "What is 412 minus 57, then times 8?". Each step needs the result of the one before."""
    first, steps = _steps(random.Random(seed))
    value = str(first)
    for word, number in steps:
        value = calculator(f"{value}{_SIGNS[word]}{number}")
    return {"prompt": _prompt(first, steps), "answer": value}


def careless_episode(seed: int) -> list[Message]:
    """Well formed, but it may stop at any step, and it picks at random for an operation that is asked for in words.

    Half of them are asked for by their signs, which `question` never does. So a model that imitates these can
    write a call, and copy a number or a sign. That "times" means `*` is not in them.
    """
    chance = random.Random(f"careless {seed}")
    first, steps = _steps(chance)
    steps = [(chance.choice([word, _SIGNS[word]]), number) for word, number in steps]
    messages: list[Message] = [{"role": "user", "content": _prompt(first, steps)}]
    value = str(first)
    for word, number in steps:
        if chance.random() < 0.25:
            value = value if len(messages) > 1 else str(chance.randrange(1000))
            break
        expression = f"{value}{chance.choice(list(_SIGNS.values())) if word in _SIGNS else word}{number}"
        value = calculator(expression)
        call = ToolCall("", "calculator", json.dumps({"expression": expression}))
        messages += [Reply("", (call,)).message(), {"role": "tool", "content": value}]
    return [*messages, {"role": "assistant", "content": f"The answer is {value}"}]


@inline
def comparison(seed: int) -> Task:
    """For the `smollm` preset."""
    first, second = random.Random(seed).sample(range(10, 100), 2)
    return {"prompt": f"Which is larger, {first} or {second}?", "answer": max(first, second)}


@inline
def named_first(task: Task, text: str) -> bool:
    """Whether the reply's first number is the answer, as in "82 is larger than 37"."""
    return re.findall("[0-9]+", text)[:1] == [str(task["answer"])]
