"""The `calculator` preset's questions, and the careless episodes that its model starts from."""

import json
import random

from headrace.agents import inline
from headrace.agents.calculator import calculator
from headrace.chat import Message, Reply, Task, ToolCall, ToolSchema

TOOLS: list[ToolSchema] = [{"type": "function", "function": {"name": "calculator"}}]
_SIGNS = {"plus": "+", "minus": "-", "times": "*"}


def _steps(chance: random.Random) -> tuple[int, list[tuple[str, int]]]:
    count = chance.choice([1, 2, 2])
    return chance.randrange(10, 1000), [(chance.choice(list(_SIGNS)), chance.randrange(2, 100)) for _ in range(count)]


def _prompt(first: int, steps: list[tuple[str, int]]) -> str:
    return f"What is {first} {', then '.join(f'{word} {number}' for word, number in steps)}?"


@inline
def question(seed: int) -> Task:
    """Such as "What is 412 minus 57, then times 8?". The second step needs the result of the first."""
    first, steps = _steps(random.Random(seed))
    value = str(first)
    for word, number in steps:
        value = calculator(f"{value}{_SIGNS[word]}{number}")
    return {"prompt": _prompt(first, steps), "answer": value}


def careless_episode(seed: int) -> list[Message]:
    """Well formed, but with each decision left to chance: whether to use the tool, for what, and when to stop.

    A model that imitates these can write a call and copy a number. That "times" means `*` is not in them.
    """
    chance = random.Random(f"careless {seed}")
    first, steps = _steps(chance)
    messages: list[Message] = [{"role": "user", "content": _prompt(first, steps)}]
    value = str(first)
    for _, number in steps:
        if chance.random() < 0.3:
            value = value if len(messages) > 1 else str(chance.randrange(1000))
            break
        expression = f"{value}{chance.choice(list(_SIGNS.values()))}{number}"
        value = calculator(expression)
        call = ToolCall("", "calculator", json.dumps({"expression": expression}))
        messages += [Reply("", (call,)).message(), {"role": "tool", "content": value}]
    return [*messages, {"role": "assistant", "content": f"The answer is {value}"}]
