"""Your own robot task: an arm from a URDF reaches for a point. From this folder:

headrace train ppo --env.id reach:Reach --env.count 64 --stop.env_steps 300000
"""

from pathlib import Path
from typing import ClassVar

import numpy as np

from headrace.codec import Array, Arrays
from headrace.robots import Task, observation, privileged, reward


class Reach(Task):
    defaults: ClassVar = {
        "model": Path(__file__).with_name("arm.urdf"),
        "home": {"shoulder": -0.8, "elbow": 1.6},
        "stiffness": 40.0,
        "damping": 3.0,
        "episode_seconds": 1.0,
    }

    def prepare(self) -> None:
        self.tip = self.scene.named("body", "tip").id
        self.goals = np.zeros((self.count, 3))

    def begin(self, slots: Array) -> tuple[Array, Array]:
        self.goals[slots] = self.draws.uniform(slots, np.array([0.3, -0.2, 0.2]), np.array([0.45, 0.2, 0.45]), 3)
        return super().begin(slots)

    def judge(self, slots: Array, failed: Array) -> tuple[Array, Arrays]:
        return self.distance()[slots] < 0.03, {"distance": self.distance()[slots]}

    @observation()
    def goal(self) -> Array:
        """Where the tip should go, in m from the foot of the stand."""
        return self.goals

    @privileged
    def miss(self) -> Array:
        return self.goals - self.physics.body_positions[:, self.tip]

    @reward(-10.0)
    def distance(self) -> Array:
        return np.linalg.norm(self.miss(), axis=1)
