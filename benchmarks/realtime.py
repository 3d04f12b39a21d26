"""The real-time presets. Name the parts to run, or none for all.

success   each task over several seeds, beside its base and the best constant offset
ideas     what each part of the method is worth
camera    the task that needs a camera
wall      missed deadlines on the wall's clock, for an outside robot, while the learner trains
"""

import argparse
import itertools
import json
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import runs

import headrace
from headrace import configure, envs, gantry, realtime
from headrace.chunks import evaluation
from headrace.chunks.base import BasePolicy
from headrace.chunks.policy import ChunkPolicy
from headrace.chunks.shapes import Shapes
from headrace.episodes import score
from headrace.realtime.robot import make_robot, spaces_of

TASKS = "toss", "cap", "seam"
IDEAS = {
    "trained synchronously": {"timing.synchronous": True},
    "gradient through all slots": {"algorithm.gradient": "all"},
    "critic without the committed actions": {"algorithm.critic_sees_committed": False},
    "no smoothing of the join": {"algorithm.smoothing": 0},
    "no smoothness at all": {"algorithm.smoothing": 0, "algorithm.smoothness": 0},
    "two-window backup": {"algorithm.backup": "two-windows"},
    "a scripted human in 20% of episodes": {"env.kwargs.helped": 0.2},
    "20% of chunks late": {"timing.late_share": 0.2},
}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("parts", nargs="*", default=["success", "ideas", "camera", "wall"])
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--seconds", type=float, default=600, help="on the wall's clock")
args = parser.parse_args()


def describe(results: list[dict[str, Any]]) -> str:
    rates = [result["success_rate"] for result in results]
    acceleration, jerk = (fmean(one["measures"][key] for one in results) for key in ("rms_acceleration", "rms_jerk"))
    return f"success {fmean(rates):.1%} {rates}, acceleration {acceleration:.3f}, jerk {jerk:.2f}"


def learned(task: str, flags: dict[str, Any], seeds: int) -> str:
    results, seconds = [], []
    for seed in range(seeds):
        with runs.trained(task, flags | {"seed": seed}) as (run_dir, summary):
            results.append(headrace.evaluate(run_dir, seed=seed))
            seconds.append(summary["seconds"])
    return f"{describe(results)}, {fmean(seconds):.0f} s a run"


def untrained(task: str) -> None:
    """The offset is the best on a grid within the bound, on other episodes than those that it is scored on."""
    config = configure.build(configure.read(task))
    robot = make_robot(config.env.id, {})
    policy = ChunkPolicy(config, Shapes.of(spaces_of(robot)), BasePolicy(config))
    parts = len(policy.residual.free)

    def play(offset: tuple[float, ...], seeds: list[int]) -> dict[str, Any]:
        residual = np.tile((*offset, 0)[:parts], (config.timing.window, 1))
        policy.correct = lambda *_: residual
        return score(evaluation.play(policy, None, robot, seeds))

    trial, grid = envs.seeds(0, 0, 40), np.linspace(-1, 1, 9)
    best = max(itertools.product(grid, grid), key=lambda offset: play(offset, trial)["success_rate"])
    for name, offset in ("base", (0, 0)), (f"constant offset {np.array(best)}", best):
        held_out = (envs.seeds(seed, 0, 200, evaluation=True) for seed in range(args.seeds))
        print(f"{task}, {name}: {describe([play(offset, seeds) for seeds in held_out])}", flush=True)


def on_the_wall() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder) / "run"
        flags = {"env.count": 0, "algorithm.warm_up_episodes": 5, "algorithm.gradient_steps": 500}  # to keep it busy
        with subprocess.Popen(runs.command("cap", run_dir, flags | {"stop.seconds": args.seconds + 15})) as launcher:
            while not (run_dir / "gateway").exists() or not (address := (run_dir / "gateway").read_text().strip()):
                assert launcher.poll() is None
                time.sleep(0.1)
            played = realtime.play(gantry.Cap(), address, spool=Path(folder) / "spool")
            launcher.wait()
        print(f"{played}; learner busy {json.loads((run_dir / 'summary.json').read_text())['learner_busy']:.0%}")


for task in TASKS * ("success" in args.parts):
    untrained(task)
    print(f"{task}, learned: {learned(task, {}, args.seeds)}", flush=True)
for (idea, flags), task in itertools.product(IDEAS.items(), TASKS * ("ideas" in args.parts)):
    print(f"{task}, {idea}: {learned(task, flags, args.seeds)}", flush=True)
if "camera" in args.parts:
    untrained("cap-camera")
    print(f"cap-camera, learned: {learned('cap-camera', {}, args.seeds)}", flush=True)
if "wall" in args.parts:
    on_the_wall()
