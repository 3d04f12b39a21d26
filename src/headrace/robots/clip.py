"""A motion clip: a table of a robot's poses over time."""

import csv
from pathlib import Path

import numpy as np

from headrace.codec import Array
from headrace.errors import InputError
from headrace.robots.scene import Scene

MAX_FILE_BYTES, MAX_FRAMES = 64 * 2**20, 100_000
BASE_COLUMNS = "x", "y", "z", "qw", "qx", "qy", "qz"


def read(path: Path, scene: Scene, seconds: float) -> Array:
    """[frames, nq]: the scene's qpos at every multiple of `seconds`. Joints that actions do not drive stay at home."""
    table = _table(path, ["time", *BASE_COLUMNS, *(name.casefold() for name in scene.joints)])
    times, poses = np.split(table, [1], axis=1)
    times = times[:, 0]
    if len(times) < 2 or (np.diff(times) <= 0).any():
        raise InputError(f"clip: {path} needs at least two rows, with times that increase")
    if not 3 <= (frames := (times[-1] - times[0]) / seconds + 1 + 1e-6) <= MAX_FRAMES:
        raise InputError(f"clip: {path} must last from 3 to {MAX_FRAMES:,} control steps: are its times in seconds?")
    turns = poses[:, 3:7]
    if (np.abs(np.linalg.norm(turns, axis=1) - 1) > 0.01).any():
        raise InputError(f"clip: in {path}, qw, qx, qy and qz must be a unit quaternion")
    low, high = scene.limits + np.array([[-0.1], [0.1]])
    if (beyond := ((poses[:, 7:] < low) | (poses[:, 7:] > high)).any(0)).any():
        raise InputError(f"clip: in {path}, {scene.joints[beyond.argmax()]} leaves its range: are angles in radians?")

    turns[1:] *= np.cumprod(np.where((turns[1:] * turns[:-1]).sum(1) < 0, -1, 1))[:, None]  # q and -q are one turn
    moments = times[0] + seconds * np.arange(int(frames))
    qpos = np.tile(scene.home, (len(moments), 1))
    qpos[:, [*range(7), *scene.positions]] = np.transpose([np.interp(moments, times, column) for column in poses.T])
    qpos[:, 3:7] /= np.linalg.norm(qpos[:, 3:7], axis=1, keepdims=True)
    return qpos


def _table(path: Path, wanted: list[str]) -> Array:
    """Those columns, in that order. Any others are left out."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"clip: {path} is larger than {MAX_FILE_BYTES >> 20} MiB")
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"clip: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"clip: {path} is not UTF-8 text") from None
    first = next((line for line in lines if line.strip()), "")
    try:
        rows = enumerate(csv.reader(lines, delimiter=max(",;\t|", key=first.count), skipinitialspace=True), 1)
        filled = ((number, row) for number, row in rows if "".join(row).strip())
        header = [name.strip().casefold() for name in next(filled, (0, []))[1]]
        for name in wanted:
            if header.count(name) != 1:
                raise InputError(
                    f"clip: the first row of {path} must name the column {name!r} once, and has {header[:40]}"
                )
        columns = [header.index(name) for name in wanted]
        table = [_numbers(row, len(header), columns, f"clip: {path}, line {number},") for number, row in filled]
    except csv.Error as error:
        raise InputError(f"clip: {path} is not valid CSV: {error}") from None
    return np.array(table).reshape(len(table), len(wanted))


def _numbers(row: list[str], count: int, columns: list[int], where: str) -> Array:
    if len(row) != count:
        raise InputError(f"{where} has {len(row)} values, but the first row has {count}")
    try:
        numbers = np.array([row[column] for column in columns], np.float64)
    except ValueError as error:
        raise InputError(f"{where} {error}") from None
    if not np.isfinite(numbers).all():
        raise InputError(f"{where} has a value that is not finite")
    return numbers
