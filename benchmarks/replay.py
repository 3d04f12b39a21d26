"""What the replay costs: the learner's waits for data, with and without the overlap, and the memory of 10M steps."""

import numpy as np
import psutil
import runs

from headrace import segment
from headrace.replay import Replay
from headrace.step import Endings, Step

STEPS, SLOTS, LENGTH, OBSERVED, ACTED = 10_000_000, 64, 16, 17, 6

# At staleness 0 nothing is collected, sampled or copied while an update runs.
for name, flags in ("overlap on", {}), ("overlap off", {"algorithm.max_staleness": 0}):
    summary = runs.headrace("sac", {"env.id": "HalfCheetah-v5", "algorithm.start_steps": 0, "stop.seconds": 20} | flags)
    print(f"{name}: waits {1 - summary['learner_busy']:.1%} of the time, {summary['steps_per_second']:,.0f} steps/s")

observation = {"obs": np.ones((SLOTS, OBSERVED), np.float32)}
recorder, ones = segment.Recorder(observation, 0), np.ones(SLOTS, np.float32)
for time in range(LENGTH):  # one step in 1,024 ends an episode, as for HalfCheetah
    endings = None if time else Endings(np.zeros(1, int), np.zeros(1, bool), {"obs": observation["obs"][:1]})
    recorder.add(np.ones((SLOTS, ACTED), np.float32), ones, 0, Step(observation, ones, endings))
block, before = recorder.block(), psutil.Process().memory_info().rss
replay = Replay(STEPS // LENGTH, n_step=3, gamma=0.99)
while replay.steps < STEPS:
    replay.add(block)
used, raw = psutil.Process().memory_info().rss - before, STEPS * (4 * (OBSERVED + ACTED + 1) + 2)
print(f"{used / 1e6:,.0f} MB, which is {used / raw:.2f} times each observation, action, reward and two flags")
