"""Writes the built-in motion clip: `python -m headrace.demos.make_clip`.

The humanoid squats with its arms raised, then twists and flaps its arms, then marches on the spot. The base is placed
so that the feet stay on the floor.
"""

import numpy as np

from headrace.codec import Array
from headrace.robots import HumanoidWalk, clip
from headrace.robots.task import MODELS

SECONDS, RATE = 10, 25


def main() -> None:
    task, time = HumanoidWalk(), np.arange(SECONDS * RATE + 1) / RATE
    scene = task.scene

    def wave(start: float, stop: float, cycles: float) -> Array:
        """A sine between those times, which sets off and ends gently."""
        share = ((time - start) / (stop - start)).clip(0, 1)
        eased: Array = np.sin(2 * np.pi * cycles * share) * np.minimum(1, 2 * np.sin(np.pi * share))
        return eased

    squat, twist, march = np.square(wave(0, 3.5, 1)), wave(3.2, 6.4, 2), wave(6.2, 10, 4)
    offsets = {"waist": 0.7 * twist}
    for side, sign in ("left", 1), ("right", -1):
        bend = 0.55 * squat + 0.5 * np.square(np.maximum(sign * march, 0))
        offsets |= {f"{side}_hip_pitch": -bend, f"{side}_knee": 2 * bend, f"{side}_ankle_pitch": -bend}
        offsets[f"{side}_shoulder_pitch"] = -1.5 * squat + 0.6 * sign * march
        offsets[f"{side}_shoulder_roll"] = 1.2 * sign * np.square(twist)
        offsets[f"{side}_elbow"] = 0.5 * squat - 0.8 * np.maximum(sign * twist, 0)

    qpos = np.tile(scene.home, (len(time), 1))
    for name, offset in offsets.items():
        qpos[:, scene.positions[scene.joints.index(name)]] += offset
    planted = scene.posed(scene.home).xpos[task.feet.bodies]
    for pose in qpos:
        feet = scene.posed(pose).xpos[task.feet.bodies]
        pose[:3] += (planted - feet)[feet[:, 2].argmin()]
    table, header = np.column_stack([time, qpos]).round(3) + 0.0, ["time", *clip.BASE_COLUMNS, *scene.joints]
    np.savetxt(MODELS / "exercise.csv", table, "%g", ",", header=",".join(header), comments="")


if __name__ == "__main__":
    main()
