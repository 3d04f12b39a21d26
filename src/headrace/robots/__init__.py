"""Robot tasks on batched CPU physics: the contract, and the built-in ones."""

from headrace.robots.hand import Hand
from headrace.robots.locomotion import HumanoidWalk, Quadruped
from headrace.robots.task import FloatingTask, Task, near, squares
from headrace.robots.terms import observation, privileged, reward
from headrace.robots.tracking import HumanoidTrack

__all__ = [
    "FloatingTask",
    "Hand",
    "HumanoidTrack",
    "HumanoidWalk",
    "Quadruped",
    "Task",
    "near",
    "observation",
    "privileged",
    "reward",
    "squares",
]
