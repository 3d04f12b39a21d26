from pathlib import Path
from typing import ClassVar

import numpy as np

from headrace.robots import Task, privileged, reward


class Fragile(Task):
    """One step in twenty breaks its simulation."""

    defaults: ClassVar = {"model": Path(__file__).parent.parent / "examples/reach/arm.urdf", "stiffness": 10}
    action_rate = None

    def to_targets(self, action):
        return np.where(self.draws.uniform(np.arange(self.count), 0, 1, 1) < 0.05, np.nan, super().to_targets(action))

    @privileged
    def seven(self):
        return np.full(self.count, 7)

    @reward(1.0)
    def alive(self):
        return np.ones(self.count)
