"""Your own tool, tasks and reward. From this folder:

headrace train grpo --env.tools agent_with_tools:price --env.reward agent_with_tools:reward \\
    --tasks.source agent_with_tools:order
"""

import random

from headrace.agents import ToolError
from headrace.chat import Task

CENTS = {"apple": 45, "bread": 230, "cheese": 515, "egg": 30, "lemon": 60, "melon": 340}


def price(item: str) -> int:
    """Looks up what one item costs, in cents.

    Args:
        item: Its name, such as "apple".
    """
    if item not in CENTS:
        raise ToolError(f"the shop sells only {', '.join(CENTS)}")
    return CENTS[item]


def order(seed: int) -> Task:
    draw = random.Random(seed)
    item, count = draw.choice(list(CENTS)), draw.randint(2, 99)
    return {"prompt": f"How many cents do {count} of the item '{item}' cost?", "answer": count * CENTS[item]}


def reward(task: Task, text: str) -> bool:
    return text.strip().rstrip(".").removesuffix(" cents").split()[-1:] == [str(task["answer"])]
