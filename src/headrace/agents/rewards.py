"""Reward functions: `reward(task, text)`, plain or async.

One returns a number, a bool (right or wrong, which also sets `success`), or a pair of a number and a bool.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeAlias

from headrace.agents.user_code import inline
from headrace.chat import Task

Reward: TypeAlias = Callable[[Task, str], Any]

# A minus after a number or a bracket subtracts, and a comma belongs to a number only before exactly three digits.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?",
    re.ASCII,
)


@inline
def exact(task: Task, text: str) -> bool:
    """Whether the reply is the answer, but for space around them."""
    return text.strip() == str(task["answer"]).strip()


@inline
def number(task: Task, text: str) -> bool:
    """Whether the last number in the reply equals the answer."""
    wanted = numeric_answer(task["answer"])
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return bool(found) and Decimal(found[-1].replace(",", "")) == wanted


def numeric_answer(answer: Any) -> Decimal:
    """An answer is one number, or a worked solution that ends in `#### NUMBER`, as in GSM8K."""
    text = str(answer).rpartition("####")[2].strip().replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"the answer {text[:40]!r} is not a number such as -1234.5, which the reward `number` needs")
    return Decimal(text.replace(",", ""))
