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
parser.add_argument("--seconds", type=float, default=15)
parser.add_argument("--only", nargs="+", default=[""], help="run the workloads whose names start with these")
args = parser.parse_args()

runs.ENVIRONMENT["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
CORES = envs.usable_cores()
COSTLY = {"env.id": "made_up:Costly"}
# The light update of `halfcheetah`, so that it is the ring that shows, and not the learner.
LIGHT = {"algorithm.batch_steps": 4096, "algorithm.epochs": 4, "algorithm.minibatches": 4}
IMAGES = COSTLY | LIGHT | {"env.kwargs.image": True, "env.count": 64, "algorithm.batch_steps": 1024}
LARGE = {"env.id": "Humanoid-v5", "env.count": 1024, "network.hidden": "512,256,128", "network.activation": "elu"}
WORKLOADS = {
    "CartPole, 1 slot": ({"env.id": "CartPole-v1", "env.count": 1} | LIGHT, None),
    "CartPole, 16 slots": ({"env.id": "CartPole-v1", "env.count": 16} | LIGHT, None),
    "CartPole, 4,096 slots": ({"env.id": "CartPole-v1", "env.count": 4096} | LIGHT | {"algorithm.batch_steps": 65536}, None),
    "Ant, 64 slots": ({"env.id": "Ant-v5", "env.count": 64} | LIGHT, None),
    "Humanoid, 1,024 slots, 512-256-128": (LARGE | LIGHT | {"algorithm.batch_steps": 16384}, None),
    "1 ms of CPU a step, 32 slots": (COSTLY | LIGHT | {"env.kwargs.burn": 0.001, "env.count": 32, "algorithm.batch_steps": 1024}, CORES / 0.001),
    "2 ms of waiting a step, 64 slots": (COSTLY | LIGHT | {"env.kwargs.sleep": 0.002, "env.count": 64}, 64 / 0.002),
    "100 ms of waiting a step, 256 slots": (COSTLY | LIGHT | {"env.kwargs.sleep": 0.1, "env.count": 256}, 256 / 0.1),
    "84x84x4 images, 64 slots": (IMAGES, None),
}  # fmt: skip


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


for name, (flags, limit) in WORKLOADS.items():
    if name.startswith(tuple(args.only)):
        show(name, runs.headrace("ppo", flags | {"stop.seconds": args.seconds}), limit)
if (name := "HalfCheetah, 64 slots through the client").startswith(tuple(args.only)):
    show(name, outside())
