"""The robot presets, each beside a random policy and one that does nothing; and `quadruped` beside UniLab's Go2."""

import argparse
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import runs

from headrace import configure, envs
from headrace.episodes import FirstEpisodes, score

EPISODES = 100
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "presets", nargs="*", default=["quadruped", "quadruped-rough", "humanoid-walk", "humanoid-track", "hand"]
)
parser.add_argument("--seeds", type=int, default=1)
parser.add_argument("--unilab", type=float, default=0, metavar="SECONDS", help="also train UniLab, for so long")
args = parser.parse_args()


def show(name: str, scores: dict[str, Any]) -> None:
    measures = {key: round(value, 3) for key, value in scores["measures"].items() if not key.startswith("reward/")}
    print(f"  {name}: return {scores['mean_return']:.1f}, success {scores['success_rate']:.0%}, {measures}", flush=True)


def untrained(preset: str, act: Callable[[tuple[int, int], float], Any]) -> dict[str, Any]:
    slots = envs.slots(envs.factory_of(configure.build(configure.read(preset)).env), EPISODES, envs.usable_cores())
    slots.reset(envs.seeds(0, 0, EPISODES, evaluation=True))
    tally, high = FirstEpisodes(EPISODES, 10**6), slots.spaces.action["action"].high
    while not tally.complete:
        tally.add(slots.step({"action": act((EPISODES, len(high)), high[0])}))
    return score(tally.episodes())


for preset in args.presets:
    for seed in range(args.seeds):
        with runs.trained(preset, {"seed": seed}) as (run_dir, summary):
            print(f"{preset}, seed {seed}: {summary['seconds']:.0f} s, {summary['steps_per_second']:,.0f} steps/s")
            for backend in "mujoco", "motrix":
                show(backend, runs.evaluate(run_dir, "--episodes", str(EPISODES), "--backend", backend))
    show("random", untrained(preset, lambda shape, most: np.random.default_rng().uniform(-most, most, shape)))
    show("nothing", untrained(preset, lambda shape, most: np.zeros(shape)))

if args.unilab:
    print("UniLab:", json.dumps(runs.unilab({"seconds": args.unilab})), flush=True)
    print("UniLab with our networks:", runs.unilab({"seconds": 30, "hidden": "128,64"})["steps_per_second"])
    theirs = {"network.hidden": "512,256,128", "env.count": 1024, "algorithm.batch_steps": 24576, "algorithm.epochs": 5}
    summary = runs.headrace("quadruped", theirs | {"algorithm.minibatches": 4, "stop.seconds": 45})
    print("Headrace with its networks and batches:", summary["steps_per_second"])
