"""What a robot's actions mean, and the limits that hold whatever arrives."""

import copy
from dataclasses import dataclass
from typing import Any, Literal, get_args

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from headrace.codec import Array
from headrace.errors import InputError
from headrace.v1 import robot_pb2 as pb

Mode = Literal["position", "velocity", "delta"]


def mode_code(mode: Mode) -> pb.ActionMode.ValueType:
    return pb.ActionMode.Value(f"ACTION_MODE_{mode.upper()}")


@dataclass(frozen=True)
class Limits:
    """For each of the d parts of an action: the range of its position, and its most speed in units a second.

    With velocities and deltas, the position is the one that `reset` gave, plus all that has been issued since.
    """

    mode: Mode
    low: ArrayLike
    high: ArrayLike
    max_speed: ArrayLike


class Limiter:
    """Each action passes through one of these, last of all."""

    def __init__(self, limits: Limits, rate_hz: float) -> None:
        if limits.mode not in get_args(Mode):
            raise InputError(f"the action mode must be one of {', '.join(get_args(Mode))}, not {limits.mode!r}")
        if not (np.isreal(rate_hz) and rate_hz > 0):
            raise InputError(f"a robot's rate_hz must be a number above 0, not {rate_hz!r}")
        try:
            bounds = np.array(np.broadcast_arrays(limits.low, limits.high, limits.max_speed), np.float64)
        except (ValueError, TypeError):
            bounds = np.zeros(0)
        if bounds.ndim != 2 or not (
            np.isfinite(bounds).all() and (bounds[0] < bounds[1]).all() and bounds[2].min() > 0
        ):
            raise InputError("limits need a finite low < high, and a max_speed > 0, for each part of an action")
        self._low, self._high, self._step = bounds[0], bounds[1], bounds[2] / rate_hz
        self._absolute, self._unit = limits.mode == "position", 1 / rate_hz if limits.mode == "velocity" else 1.0
        self._position, self._is_velocity = self._low, limits.mode == "velocity"

    @property
    def space(self) -> gym.spaces.Box:
        low, high = (self._low, self._high) if self._absolute else (-self._step / self._unit, self._step / self._unit)
        return gym.spaces.Box(low.astype(np.float32), high.astype(np.float32))

    def start(self, position: Any) -> None:
        self._position = self.checked(position, "the position that reset returned")

    def checked(self, values: Any, what: str) -> Array:
        try:
            array = np.array(values, np.float64)
        except (ValueError, TypeError):
            array = np.zeros(0)
        if array.shape != self._low.shape or not np.isfinite(array).all():
            raise InputError(f"{what} must be {len(self._low)} finite numbers, not {values!r:.80}")
        return array

    def hold(self) -> Array:
        return np.array(self._position) if self._absolute else np.zeros(self._position.shape)

    def issue(self, action: Array | None, share: float = 1.0) -> Array:
        """The nearest allowed action; None holds. A robot that starts out of range returns at its most speed.

        `share` is how much of a frame has truly passed since the last, so that catching up is no faster.
        """
        if action is None:
            return self.hold()
        here, step = self._position, self._step * (1.0 if self._is_velocity else share)
        if self._absolute:
            self._position = _within(_within(action, self._low, self._high), here - step, here + step)
            return np.array(self._position)
        move = _within(_within(action * self._unit, self._low - here, self._high - here), -step, step)
        self._position = here + move
        return move / self._unit

    def preview(self, actions: list[Array | None]) -> Array:
        """[len(actions), d]: what `issue` would make of them."""
        trial = copy.copy(self)
        return np.array([trial.issue(action) for action in actions])


def _within(values: Array, low: Array, high: Array) -> Array:
    clipped: Array = np.minimum(np.maximum(values, low), high)
    return clipped
