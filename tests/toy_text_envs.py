"""Text environments for whole runs of the `slow-tools` model."""

import asyncio
import itertools
import time

from headrace.agents import Outcome

_made = itertools.count()


class SayA:
    def __init__(self, task):
        self.task = task

    def reset(self):
        return "say a"

    def step(self, reply):
        return Outcome("", reply.count("a"), True)


class Faulty(SayA):
    """Of each 16 episodes, one raises, one hangs, one returns nonsense, and one outgrows the context."""

    def __init__(self, task):
        self.fault, self.turns = next(_made) % 16, 0

    def step(self, reply):
        self.turns += 1
        if self.fault == 0:
            raise KeyError("\x1b[2Jlost")
        if self.fault == 5:
            time.sleep(3600)
        if self.fault == 10:
            return Outcome("", float("nan"), True)
        return Outcome("long " * 40, 5, done=self.fault != 15)


class Broken(SayA):
    def reset(self):
        raise RuntimeError("no licence")


class Straggling(SayA):
    async def step(self, reply):
        await asyncio.sleep(3600 if next(_made) == 40 else 0)
        return super().step(reply)


class Constant(SayA):
    def step(self, reply):
        return Outcome("", 1, True)


class Blocking(SayA):
    async def step(self, reply):
        time.sleep(3600 if next(_made) == 3 else 0)
        return super().step(reply)


class Breaking(SayA):
    def reset(self):
        return super().reset() if next(_made) < 64 else {}["gone"]
