"""An environment that does nothing but take its time, to measure how well the learner is kept fed."""

import asyncio
import random

from headrace.agents import Outcome, inline
from headrace.chat import Task


class SlowTools:
    """Each step waits for a lognormal time with a sigma of 1, and pays 1 for each "a" in the reply.

    With `spread`, the number of turns is drawn for each task, from `turns` to that many times as many.
    """

    @inline
    def __init__(self, task: Task, turns: int = 4, mean_seconds: float = 0.2, spread: int = 1) -> None:
        self._left, self._mean_seconds = random.Random(task["seed"]).randint(turns, turns * spread), mean_seconds

    @inline
    def reset(self) -> str:
        return "say a"

    async def step(self, reply: str) -> Outcome:
        await asyncio.sleep(self._mean_seconds * random.lognormvariate(-0.5, 1.0))
        self._left -= 1
        return Outcome("go", reply.count("a"), done=not self._left)
