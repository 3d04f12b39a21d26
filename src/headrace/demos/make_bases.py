"""Makes the built-in base policies: `python -m headrace.demos.make_bases [NAME ...]`.

Each is cloned from all of 600 demonstrations, the failures too, of its task's script with the fault that it declares.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from headrace import gantry, lerobot
from headrace.chunks.cloning import clone
from headrace.gantry.machine import RATE_HZ, Gantry

TASKS: dict[str, Callable[[], Gantry]] = {
    "toss": gantry.Toss,
    "cap": gantry.Cap,
    "cap-camera": gantry.CameraCap,
    "seam": gantry.Seam,
}
_FIRST_SEED = 2**32  # above any that a run or an evaluation uses


def demonstrate(task: Gantry, seed: int, faulty: bool = True) -> lerobot.Demonstration:
    task.reset(seed)
    actions, seen, rewards = task.script(faulty), [], []
    for action in actions:
        seen.append(task.observe())
        rewards.append(task.act(action).reward)
    observations = {name: np.array([one[name] for one in seen]) for name in seen[0] if name != "camera"}
    return lerobot.Demonstration(observations, actions.astype(np.float32), extras={"next.reward": np.array(rewards)})


def main() -> None:
    for name in sys.argv[1:] or TASKS:
        task, folder = TASKS[name](), Path(__file__).parents[1] / "presets" / "bases" / name
        shutil.rmtree(folder, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            lerobot.write(
                data := Path(scratch) / "data", (demonstrate(task, _FIRST_SEED + n) for n in range(600)), RATE_HZ
            )
            print(name, clone(data, folder, horizon=24, steps=30_000, observations=["time", "goal", "position"]))


if __name__ == "__main__":
    main()
