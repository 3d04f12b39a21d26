"""The spaces of a real-time run: the robot's own, and the token of the base."""

from typing import Any

import gymnasium as gym
import numpy as np

from headrace.codec import Array, Arrays
from headrace.errors import InputError
from headrace.spaces import Leaf, Spaces, conform, finite, read_array

MAX_ACTION_WIDTH, MAX_TOKEN = 256, 2**16


class Shapes:
    """A run's observation space is a Dict of `robot` and, if the base gives one, `token`."""

    def __init__(self, spaces: Spaces) -> None:
        assert isinstance(spaces.observation_space, gym.spaces.Dict)
        self.spaces, self.robot = spaces, Spaces(spaces.observation_space["robot"], spaces.action_space)
        self.leaves: dict[str, Leaf] = {str(leaf.path[0]): leaf for leaf in self.robot.observation.values()}
        """Of the robot's observation, by its own names."""
        self.action = spaces.action["action"]
        self.width = self.action.low.size
        self.token_size = token.low.size if (token := spaces.observation.get("obs/token")) else 0

    @classmethod
    def of(cls, robot: Spaces, token_size: int = 0) -> "Shapes":
        observed, action = robot.observation.values(), robot.action.get("action")
        if any(len(leaf.path) != 1 or not isinstance(leaf.path[0], str) or leaf.discrete for leaf in observed):
            raise InputError("a robot's observation must be a Dict of Boxes")
        if any(leaf.dtype == np.uint8 and len(leaf.shape) != 3 for leaf in observed):
            raise InputError("a robot's uint8 observations must be images: [height, width, channels]")
        if not action or action.dtype != np.float32 or len(action.shape) != 1 or action.low.size > MAX_ACTION_WIDTH:
            raise InputError(f"a robot's action must be a Box of one axis, with up to {MAX_ACTION_WIDTH} numbers")
        if not np.isfinite(action.high - action.low).all():
            raise InputError("a robot's action must have finite bounds")
        if token_size > MAX_TOKEN:
            raise InputError(f"the base's token has {token_size:,} numbers, and the limit is {MAX_TOKEN:,}")
        parts: dict[str, Any] = {"robot": robot.observation_space}
        parts |= {"token": gym.spaces.Box(-np.inf, np.inf, (token_size,))} if token_size else {}
        return cls(Spaces(gym.spaces.Dict(parts), robot.action_space))

    def require_robot(self, other: "Shapes") -> None:
        """A robot's limits are its own affair, so they may differ."""
        theirs = self.robot.action_space if other.width == self.width else other.robot.action_space
        self.robot.require_same(Spaces(other.robot.observation_space, theirs))

    def blank(self) -> Arrays:
        return {name: np.zeros(leaf.shape, leaf.dtype) for name, leaf in self.leaves.items()}

    def read_observation(self, tensors: Any) -> Arrays:
        if set(tensors) != self.leaves.keys():
            raise InputError(f"expected the observations {sorted(self.leaves)}, but got {sorted(tensors)[:20]}")
        return self.checked({name: read_array(tensors[name], name, leaf.shape) for name, leaf in self.leaves.items()})

    def checked(self, observation: dict[str, Any]) -> Arrays:
        """The robot's parts of an observation, in their own types."""
        for name, leaf in self.leaves.items():
            array = np.asarray(observation.get(name))
            if array.shape != leaf.shape or array.dtype.kind not in "biuf":
                raise InputError(f"the observation needs {name!r}, as numbers of shape {leaf.shape}")
            if array.dtype != np.uint8:
                moderate(array, name)
        return conform(self.leaves, {name: np.asarray(observation[name]) for name in self.leaves})


def moderate(array: Array, name: str, most: float = 1e12) -> Array:
    """As float32. An archived episode is trained on for good, so one huge number would spoil the run for good."""
    if np.abs(array := finite(array, name)).max(initial=0) > most:
        raise InputError(f"{name} is beyond +-{most:g}")
    return array


def shrunk_shape(shape: tuple[int, ...], side: int) -> tuple[int, int, int]:
    """Of an image, once neither its height nor its width is above `side`."""
    return min(shape[0], side), min(shape[1], side), shape[2]


def shrink(image: Array, side: int) -> Array:
    """Each new pixel is the mean of those that it covers."""
    shape = shrunk_shape(image.shape, side)
    if shape == image.shape:
        return image
    rows, columns = (np.arange(shape[axis] + 1) * image.shape[axis] // shape[axis] for axis in range(2))
    sums = np.add.reduceat(np.add.reduceat(image, rows[:-1], 0, np.uint32), columns[:-1], 1)
    means: Array = sums // np.outer(np.diff(rows), np.diff(columns))[..., None].astype(np.uint32)
    return means.astype(np.uint8)
