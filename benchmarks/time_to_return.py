"""Seconds from launch to a return of 1,500 on HalfCheetah, beside Stable-Baselines3 with EnvPool."""

import argparse
import math
from statistics import median

import runs

from headrace import configure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--limit", type=float, default=90, help="seconds after which a run has failed")
args = parser.parse_args()
runs.ENVIRONMENT["JAX_PLATFORMS"] = "cpu"

TARGET = 1500
preset = configure.build(configure.read("halfcheetah"))
# The peer also gets a turn with the preset's settings, so that the ratio does not rest on tuning one side.
TUNED = {
    "learning-rate": preset.algorithm.learning_rate,
    "gae-lambda": preset.algorithm.gae_lambda,
    "clip": preset.algorithm.clip,
    "log-std": preset.network.log_std,
}


def ours(seed: int, cold: bool) -> float:
    summary = runs.headrace("halfcheetah", {"seed": seed, "stop.mean_return": TARGET, "stop.seconds": args.limit}, cold)
    return summary["seconds"] if summary["stop_reason"] == "mean_return" else math.inf


def theirs(seed: int, settings: dict[str, float]) -> float:
    flags = {"envs": preset.env.count, "seed": seed, "target": TARGET, "seconds": args.limit} | settings
    return runs.peer("stable_baselines3", flags)["seconds_to_target"] or math.inf


runs.headrace("halfcheetah", {"stop.updates": 1})  # fills the caches, as any earlier run would
sides = {
    "Headrace": lambda seed: ours(seed, cold=False),
    "Headrace, with nothing compiled yet": lambda seed: ours(seed, cold=True),
    "Stable-Baselines3": lambda seed: theirs(seed, {}),
    "Stable-Baselines3, with the preset's settings": lambda seed: theirs(seed, TUNED),
}
times = [{name: side(seed) for name, side in sides.items()} for seed in range(args.seeds)]
for name in sides:
    seconds = [round(turn[name], 1) for turn in times]
    ratio = median(turn[name] for turn in times) / median(turn["Headrace"] for turn in times)
    print(f"{name}: {median(seconds)} s {seconds}, {ratio:.2f} times Headrace's")
