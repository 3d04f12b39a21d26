"""The callbacks that a robot and its operator give."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from headrace import plugins
from headrace.codec import Array
from headrace.errors import InputError, one_line
from headrace.realtime.limits import Limiter, Limits
from headrace.spaces import Spaces
from headrace.v1 import robot_pb2 as pb

MAX_REWARD = 1e4


class Feedback(NamedTuple):
    """What a task that can judge itself makes of a frame."""

    reward: float = 0.0
    done: bool = False
    success: bool | None = None


class Robot(Protocol):
    """Every callback runs in the thread that called `play`. `observe` and `act` together must fit in a frame."""

    @property
    def rate_hz(self) -> float: ...

    @property
    def limits(self) -> Limits: ...

    def reset(self, seed: int) -> ArrayLike:
        """Gets ready for an episode, however long that takes, and returns the position [d] that it is holding."""

    def observe(self) -> Mapping[str, ArrayLike]:
        """Arrays by name, of the same shapes each time. A camera's is uint8 [height, width, 3]."""

    def act(self, action: Array) -> Feedback | None:
        """Issues one frame's action [d], which is within the limits."""

    def stop(self) -> None:
        """Comes to a safe rest. It follows every episode, after an exception, Ctrl-C or SIGTERM too."""


class Absolute(NamedTuple):
    """A human's action, in place of the policy's."""

    action: ArrayLike


class Residual(NamedTuple):
    """A human's correction, added to the policy's action."""

    change: ArrayLike


class Mark(enum.Enum):
    """Ends the episode. A discarded one is archived, but not trained on."""

    SUCCESS = pb.MARK_SUCCESS
    FAILURE = pb.MARK_FAILURE
    DISCARD = pb.MARK_DISCARD


Operator = Callable[[], Absolute | Residual | Mark | None]
"""Asked at every frame, so it must not wait."""
Judge = Callable[[], Mark | None]
"""Asked once an episode has ended with no mark and the robot has stopped, so it may wait."""


def spaces_of(robot: Robot) -> Spaces:
    """From one observation, and the limits."""
    if lacking := [
        name for name in ("rate_hz", "limits", "reset", "observe", "act", "stop") if not hasattr(robot, name)
    ]:
        raise InputError(f"a robot needs {' and '.join(lacking)}: see headrace.realtime.Robot")
    if not isinstance(seen := robot.observe(), Mapping):
        raise InputError(f"observe must return arrays by name, not {type(seen).__name__}")
    boxes: dict[str, Any] = {}
    for name, array in ((name, np.asarray(value)) for name, value in seen.items()):
        if array.dtype.kind not in "biuf":
            raise InputError(f"the observation {name!r} is not made of numbers")
        if array.dtype == np.uint8 and array.ndim == 3:
            boxes[name] = gym.spaces.Box(0, 255, array.shape, np.uint8)
        else:
            boxes[name] = gym.spaces.Box(-np.inf, np.inf, array.shape)
    return Spaces(gym.spaces.Dict(boxes), Limiter(robot.limits, robot.rate_hz).space)


def make_robot(robot_id: str | None, kwargs: Mapping[str, Any]) -> Robot:
    """From a run's `env.id` and `env.kwargs`."""
    if robot_id is None:
        raise InputError("the run has no robot of its own: give a simulated one with --env.id")
    factory = plugins.load(robot_id, "env.id")
    try:
        robot: Robot = factory(**kwargs)
    except Exception as error:
        raise InputError(f"env.id: cannot make {robot_id!r}: {one_line(error)}") from error
    return robot
