"""Trains a run on an environment in this process. Start the run first:

headrace train cartpole --env.count 0 --local.port 7700
"""

import sys

import gymnasium as gym

from headrace.client import play

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:7700"
played = play(lambda: gym.make("CartPole-v1"), address, count=32)
print(f"{played.episodes} episodes; the last returned {played.returns[-1]}")
