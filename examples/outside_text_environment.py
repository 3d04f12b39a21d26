"""A text environment in a process of its own.

headrace train slow-tools --env.count 0 --local.port 7700
python examples/outside_text_environment.py 127.0.0.1:7700
"""

import sys

from headrace.agent_client import play
from headrace.agents import Outcome
from headrace.chat import Task


class Echo:
    """Pays for each time that the model says the letter of the episode's group."""

    def __init__(self, task: Task) -> None:
        self.letter = "ab"[task["group"] % 2]

    def reset(self) -> str:
        return f"say {self.letter}"

    def step(self, reply: str) -> Outcome:
        return Outcome("", reward=reply.count(self.letter), done=True)


played = play(Echo, sys.argv[1], count=64)
print(f"{played.episodes} episodes, the latest of which scored {played.returns[-1]}")
