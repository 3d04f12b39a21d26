"""Filming an episode, with or without a display."""

import os
import re
import sys
import traceback
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import gymnasium as gym
import numpy as np

from headrace.codec import Array
from headrace.envs import Factory
from headrace.errors import InputError, one_line

_FRAME_RATE = 25  # roughly: drawing without a GPU takes far longer than a step
_MAX_SECONDS = 60
_GL_MODULES = re.compile(r"^OpenGL|^glfw|mujoco.*(render|egl|osmesa)")
_GL_HINT = (
    "without a display MuJoCo needs EGL (apt install libegl1 libgl1-mesa-dri), and MUJOCO_GL=egl before it is imported"
)


def choose_gl() -> None:
    """MuJoCo reads this when it is imported, and would otherwise try to open a window."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")


class Filmed(gym.Wrapper[Any, Any, Any, Any]):
    """Writes its first episode to an mp4 that plays in real time. The file appears when this is closed."""

    def __init__(self, make: Factory, path: Path) -> None:
        try:
            super().__init__(make())
        except InputError as error:
            raise _explained(error.__cause__) or error from None
        steps_per_second = self.env.metadata.get("render_fps") or _FRAME_RATE
        self._stride = max(1, round(steps_per_second / _FRAME_RATE))
        self._rate = Fraction(float(steps_per_second) / self._stride).limit_denominator(1000)
        self._path, self._draft = path, path.with_name(f".{path.name}.draft")
        self._stream: av.VideoStream | None = None
        self._steps, self._over = 0, False
        self.last_info: dict[str, Any] = {}
        """Of the latest step that belongs to the first episode."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        outcome = self.env.reset(seed=seed, options=options)
        if not self._over:
            self._shoot()
        return outcome

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        *_, terminated, truncated, self.last_info = outcome = self.env.step(action)
        self._steps, self._over = self._steps + 1, terminated or truncated
        if self._steps % self._stride == 0 and self._steps // self._stride < _MAX_SECONDS * self._rate:
            self._shoot()
        return outcome

    def close(self) -> None:
        if self._stream:
            self._file.mux(self._stream.encode())
            self._file.close()
            self._draft.replace(self._path)
        self.env.close()

    def _shoot(self) -> None:
        frame = self._draw()
        if not self._stream:
            self._file = av.open(self._draft, "w", format="mp4")
            height, width = (side + side % 2 for side in frame.shape[:2])  # as H.264 needs
            options = {"preset": "veryfast"}
            self._stream = self._file.add_stream("libx264", self._rate, options, height=height, width=width)
        self._file.mux(self._stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))

    def _draw(self) -> Array:
        try:
            frame: Any = self.env.render()
        except Exception as error:
            raise _explained(error) or InputError(f"cannot make a video: {one_line(error)}") from error
        if not (isinstance(frame, np.ndarray) and frame.shape[2:] == (3,) and frame.dtype == np.uint8):
            raise InputError("cannot make a video: the environment's render() must return uint8 [height, width, 3]")
        return np.ascontiguousarray(frame)


def _explained(error: BaseException | None) -> InputError | None:
    """For the errors that do not say what to do. Gymnasium's own name the package to install."""
    if isinstance(error, NotImplementedError) or (isinstance(error, TypeError) and "render_mode" in str(error)):
        return InputError("cannot make a video: the environment must take render_mode='rgb_array', and have render()")
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    if error and any(_GL_MODULES.search(frame.f_globals.get("__name__", "")) for frame, _ in frames):
        return InputError(f"cannot make a video: {_GL_HINT} ({one_line(error)[:200]})")
    return None
