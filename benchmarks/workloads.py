"""Steps/s on work that nothing was tuned for, each beside the most that its environments allow."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import runs

from headrace import client, envs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=30)
parser.add_argument("--only", nargs="+", default=[""], help="run the workloads whose names start with these")
args = parser.parse_args()

runs.ENVIRONMENT["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
CORES = envs.usable_cores()
COSTLY = "made_up:Costly"
# The light update of `halfcheetah`, so that it is the ring that shows, and not the learner.
LIGHT = {"algorithm.batch_steps": 4096, "algorithm.epochs": 4, "algorithm.minibatches": 4}
LARGE = {"network.hidden": "512,256,128", "network.activation": "elu", "algorithm.batch_steps": 16384}
SHORT = {"algorithm.batch_steps": 1024}
# Name: environment, slots, other flags, and the steps/s that the environments alone would allow.
WORKLOADS = {
    "CartPole, 1 slot": ("CartPole-v1", 1, {}, None),
    "CartPole, 16 slots": ("CartPole-v1", 16, {}, None),
    "CartPole, 4,096 slots": ("CartPole-v1", 4096, {"algorithm.batch_steps": 65536}, None),
    "Ant, 64 slots": ("Ant-v5", 64, {}, None),
    "Humanoid, 1,024 slots, 512-256-128": ("Humanoid-v5", 1024, LARGE, None),
    "1 ms of CPU a step, 32 slots": (COSTLY, 32, {"env.kwargs.burn": 0.001} | SHORT, CORES / 0.001),
    "2 ms of waiting a step, 64 slots": (COSTLY, 64, {"env.kwargs.sleep": 0.002}, 64 / 0.002),
    "100 ms of waiting a step, 256 slots": (COSTLY, 256, {"env.kwargs.sleep": 0.1}, 256 / 0.1),
    "84x84x4 images, 64 slots": (COSTLY, 64, {"env.kwargs.image": True} | SHORT, None),
}


def outside() -> dict:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder) / "run"
        flags = {"env.count": 0, "algorithm.segment_steps": 64, "stop.seconds": args.seconds}
        with subprocess.Popen(runs.command("halfcheetah", run, flags), env=runs.ENVIRONMENT):
            while not (run / "gateway").exists():
                time.sleep(0.05)
            client.play("HalfCheetah-v5", (run / "gateway").read_text().strip(), count=64)
        return json.loads((run / "summary.json").read_text())


def show(name: str, summary: dict, limit: float | None = None) -> None:
    rate = summary["steps_per_second"]
    share = f", {rate / limit:.0%} of the limit" if limit else ""
    print(f"{name}: {rate:,.0f} steps/s{share}, learner busy {summary['learner_busy']:.0%}", flush=True)


for name, (env, count, flags, limit) in WORKLOADS.items():
    if name.startswith(tuple(args.only)):
        run = {"env.id": env, "env.count": count, "stop.seconds": args.seconds}
        show(name, runs.headrace("ppo", LIGHT | flags | run), limit)
if (name := "HalfCheetah, 64 slots through the client").startswith(tuple(args.only)):
    show(name, outside())
