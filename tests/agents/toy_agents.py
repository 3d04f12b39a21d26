"""Users' code, for the tests to name by import path."""

import random

from headrace.agents import ModelAgent, Outcome


def sums(seed, top=99):
    draw = random.Random(seed)
    left, right = draw.randint(0, top), draw.randint(0, top)
    return {"question": f"{left} + {right}", "answer": left + right}


async def length(task, text):
    return len(text) / 10


class Countdown:
    def __init__(self, task, start=2):
        self.left = start

    def reset(self):
        return self.left

    def step(self, action):
        self.left -= action
        return Outcome(self.left, 1.0, self.left <= 0)


class Counter(ModelAgent):
    def __init__(self, word):
        super().__init__()
        self.word = word

    def observe(self, observation):
        super().observe(f"{observation} {self.word}")

    async def act(self, reply):
        return int(super().act(reply))
