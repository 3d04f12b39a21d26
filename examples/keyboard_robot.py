"""A robot of your own in a real-time run, with a keyboard to steer it and to mark its episodes.

    headrace train cap --env.count 0 --local.port 7700
    python keyboard_robot.py 127.0.0.1:7700

A simulated gantry stands in for the hardware. Keys: w a s d nudge the policy's action, r and f drive up and down in
place of the policy, y marks a success, n a failure, and x discards the episode.
"""

import os
import select
import sys
import termios
import time
import tty

import numpy as np

from headrace import gantry
from headrace.codec import Array
from headrace.realtime import Absolute, Feedback, Limits, Mark, Residual, play

NUDGES = {"w": [0, 0.003, 0], "a": [-0.003, 0, 0], "s": [0, -0.003, 0], "d": [0.003, 0, 0]}
DRIVES = {"r": [0, 0, 0.001], "f": [0, 0, -0.001]}
MARKS = {"y": Mark.SUCCESS, "n": Mark.FAILURE, "x": Mark.DISCARD}


class MyRobot:
    rate_hz = 30
    limits = Limits("position", low=[-0.1, -0.1, -0.03], high=[0.1, 0.1, 0.1], max_speed=0.5)

    def __init__(self) -> None:
        self.hardware = gantry.Cap()

    def reset(self, seed: int) -> Array:
        self.target = self.hardware.reset(seed)
        return self.target

    def observe(self) -> dict[str, Array]:
        return self.hardware.observe()

    def act(self, action: Array) -> Feedback | None:
        self.target = action
        return self.hardware.act(action)  # None will do, if only an operator can tell a success

    def stop(self) -> None:
        print("stopped", flush=True)


class Keyboard:
    """A terminal tells of no key's release, so a key counts as down until its repeats stop."""

    def __init__(self, robot: MyRobot) -> None:
        self.robot, self.key, self.pressed = robot, "", 0.0

    def __call__(self) -> Absolute | Residual | Mark | None:
        if select.select([sys.stdin], [], [], 0)[0]:
            self.key, self.pressed = os.read(sys.stdin.fileno(), 64)[-1:].decode(errors="ignore"), time.monotonic()
        if self.key in MARKS:
            mark, self.key = MARKS[self.key], ""
            return mark
        if time.monotonic() - self.pressed > 0.5:
            return None
        if self.key in DRIVES:
            return Absolute(self.robot.target + np.array(DRIVES[self.key]))
        return Residual(NUDGES[self.key]) if self.key in NUDGES else None


if __name__ == "__main__":
    robot, terminal = MyRobot(), termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        print(play(robot, sys.argv[1], operator=Keyboard(robot)))
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, terminal)
