"""Episodes written to a new dataset's folder as they come."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.codec import Array, Arrays
from headrace.errors import InputError, one_line
from headrace.lerobot import video
from headrace.lerobot.layout import BOOKKEEPING, CAMERA, EPISODES, INFO, OBSERVATION, TASKS, VERSION, Demonstration
from headrace.lerobot.stats import ImageStats, NumberStats

FILES_PER_CHUNK = 1000
DATA_FILE_MB = 100
VIDEO_FILE_MB = 200
# LeRobot looks a frame up by a float32 time, to within 0.1 ms, which float32 cannot resolve beyond 1024 s.
VIDEO_FILE_SECONDS = 1000
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
# LeRobot takes a task's text from the index of a pandas frame, which this tells pandas how to build.
_TASK_FRAME = {
    "index_columns": ["task"],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in [("task_index", "int64", "int64"), ("task", "unicode", "object")]
    ],
}


def write(folder: Path, episodes: Iterable[Demonstration], fps: float) -> None:
    """The folder must not exist yet, and appears only once it is whole."""
    if os.path.lexists(folder):
        raise InputError(f"{folder} already exists")
    if not 0.01 <= fps <= 10_000:
        raise InputError(f"cannot write {folder}: fps must be from 0.01 to 10000, and is {fps}")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
            with ExitStack() as stack:
                draft = _Draft(Path(scratch, "draft"), float(fps), stack)
                for episode in episodes:
                    draft.add(episode, f"cannot write {folder}: episode {draft.episodes}")
                if not draft.episodes:
                    raise InputError(f"cannot write {folder}: there are no episodes")
                draft.describe()
            draft.folder.rename(folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {one_line(error)}") from error


class _Series:
    """Numbered files. The next is begun when an episode would take this one beyond a limit."""

    def __init__(self, folder: Path, suffix: str, megabytes: float) -> None:
        self._folder, self._suffix, self._limit = folder, suffix, megabytes * 2**20
        self._number, self._bytes, self.seconds = -1, 0, Fraction()
        self.file: Any = None

    def make_room(self, size: int, begin: Callable[[Path], Any], seconds: Fraction = Fraction()) -> dict[str, int]:
        """Returns where the episode goes."""
        full = not self.file or self._bytes + size > self._limit or self.seconds + seconds > VIDEO_FILE_SECONDS
        self._number += full
        place = dict(zip(("chunk_index", "file_index"), divmod(self._number, FILES_PER_CHUNK), strict=True))
        if full:
            self.close()
            path = self._folder / (_FILE.format(**place) + self._suffix)
            path.parent.mkdir(parents=True, exist_ok=True)
            self.file, self._bytes, self.seconds = begin(path), 0, Fraction()
        self._bytes, self.seconds = self._bytes + size, self.seconds + seconds
        return place

    def make_room_for(self, table: pa.Table) -> dict[str, int]:
        begin = partial(pq.ParquetWriter, schema=table.schema, use_dictionary=False, write_page_checksum=True)
        return self.make_room(table.nbytes + 400 * table.num_columns, begin)  # a column has headers in each episode

    def close(self) -> None:
        if self.file:
            self.file.close()


class _Draft:
    def __init__(self, folder: Path, fps: float, stack: ExitStack) -> None:
        self.folder, self._stack, self._rate = folder, stack, Fraction(fps).limit_denominator(1001)
        self._fps = int(fps) if fps.is_integer() else fps
        self.episodes, self._frames = 0, 0
        self._features: dict[str, dict[str, Any]] = {}
        self._stats: dict[str, ImageStats | NumberStats] = {}
        self._tasks: dict[str, int] = {}
        self._series: dict[str, _Series] = {}

    def add(self, episode: Demonstration, where: str) -> None:
        columns = _columns(episode, where)
        length = len(episode.actions)
        frames, task = np.arange(length), self._tasks.setdefault(episode.task, len(self._tasks))
        times = (frames / float(self._rate)).astype(np.float32)
        books = times, frames, np.full(length, self.episodes), self._frames + frames, np.full(length, task)
        columns |= dict(zip(BOOKKEEPING, books, strict=True))
        features = {key: self._feature(values) for key, values in columns.items()}
        self._features = self._features or features
        for key in self._features | features:
            if (now := features.get(key)) != (first := self._features.get(key)):
                shapes = [f"{each['dtype']} {each['shape']}" if each else "absent" for each in (now, first)]
                raise InputError(f"{where}: {key!r} is {shapes[0]}, and was {shapes[1]} in episode 0")

        row: dict[str, Any] = {"episode_index": self.episodes, "tasks": [episode.task], "length": length}
        row |= {"dataset_from_index": self._frames, "dataset_to_index": self._frames + length}
        table = pa.table({key: _arrow(columns[key]) for key in self._features if not _is_image(columns[key])})
        data = self._files("data", ".parquet", DATA_FILE_MB)
        row |= _under("data", data.make_room_for(table))
        data.file.write_table(table)
        for key in self._features:
            if _is_image(values := columns[key]):
                row |= _under(f"videos/{key}", self._film(key, values))
            if values.dtype.kind != "U":
                stats = self._stats.setdefault(key, ImageStats() if _is_image(values) else NumberStats())
                row |= _under(f"stats/{key}", _plain(stats.add(values)))
        # The row says which file it is in itself.
        listing = self._files(EPISODES, ".parquet", DATA_FILE_MB)
        place = listing.make_room_for(
            pa.Table.from_pylist([row | _under(EPISODES, {"chunk_index": 0, "file_index": 0})])
        )
        listing.file.write_table(pa.Table.from_pylist([row | _under(EPISODES, place)]))
        self.episodes, self._frames = self.episodes + 1, self._frames + length

    def describe(self) -> None:
        tasks = {"task_index": list(self._tasks.values()), "task": list(self._tasks)}
        pq.write_table(pa.table(tasks, metadata={"pandas": json.dumps(_TASK_FRAME)}), self.folder / TASKS)
        filmed = any(feature["dtype"] == "video" for feature in self._features.values())
        info = {
            "codebase_version": VERSION,
            "robot_type": None,
            "total_episodes": self.episodes,
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": DATA_FILE_MB,
            "video_files_size_in_mb": VIDEO_FILE_MB,
            "fps": self._fps,
            "splits": {"train": f"0:{self.episodes}"},
            "data_path": f"data/{_FILE}.parquet",
            "video_path": f"videos/{{video_key}}/{_FILE}.mp4" if filmed else None,
            "features": self._features,
        }
        (self.folder / INFO).write_text(json.dumps(info, indent=2))
        stats = {key: _plain(stats.total()) for key, stats in self._stats.items()}
        (self.folder / "meta/stats.json").write_text(json.dumps(stats, indent=2))

    def _files(self, name: str, suffix: str, megabytes: float) -> _Series:
        if name not in self._series:
            self._series[name] = self._stack.enter_context(closing(_Series(self.folder / name, suffix, megabytes)))
        return self._series[name]

    def _film(self, key: str, images: Array) -> dict[str, Any]:
        clip, seconds = video.encode(images, self._rate), len(images) / self._rate
        reels = self._files(f"videos/{key}", ".mp4", VIDEO_FILE_MB)
        place = reels.make_room(len(clip), video.Reel, seconds)
        reels.file.write(clip)
        return {**place, "from_timestamp": float(reels.seconds - seconds), "to_timestamp": float(reels.seconds)}

    def _feature(self, values: Array) -> dict[str, Any]:
        shape = list(values.shape[1:]) or [1]
        if not _is_image(values):
            return {"dtype": "string" if values.dtype.kind == "U" else values.dtype.name, "shape": shape, "names": None}
        notes = {"height": shape[0], "width": shape[1], "channels": 3, "fps": self._fps, "is_depth_map": False}
        notes = {f"video.{name}": x for name, x in {**notes, "codec": "h264", "pix_fmt": video.PIXEL_FORMAT}.items()}
        names = ["height", "width", "channels"]
        return {"dtype": "video", "shape": shape, "names": names, "info": notes | {"has_audio": False}}


def _columns(episode: Demonstration, where: str) -> Arrays:
    """By feature, and checked."""
    if episode.actions.ndim != 2 or not episode.actions.size:
        raise InputError(f"{where}: the actions must be [T, d] and not empty, and are {list(episode.actions.shape)}")
    # Each with the numbers of axes that it may have. LeRobot has no type for more than five a frame.
    entries = [("action", episode.actions.astype(np.float32), range(2, 3))]
    for name, values in episode.observations.items():
        key, values = (CAMERA + name, values) if _is_image(values) else (OBSERVATION + name, values.astype(np.float32))
        entries.append((key, values, range(2, 7)))
    entries += [(key, values, range(1, 2)) for key, values in episode.extras.items()]
    columns: Arrays = {}
    for key, values, axes in entries:
        reserved = key in (*BOOKKEEPING, "task") or (key in episode.extras and key.startswith(OBSERVATION))
        if reserved or key in columns or "/" in key:
            raise InputError(f"{where}: the name {key!r} is taken, or has a slash")
        if values.ndim not in axes or len(values) != len(episode.actions) or not values.size:
            raise InputError(
                f"{where}: {key!r} has the wrong shape, {list(values.shape)}, for {len(episode.actions)} frames"
            )
        if values.dtype.kind not in "biufU" or (values.dtype.kind == "f" and not np.isfinite(values).all()):
            raise InputError(f"{where}: {key!r} has values that are not finite numbers")
        columns[key] = values
    return columns


def _is_image(values: Array) -> bool:
    return values.dtype == np.uint8 and values.shape[3:] == (3,)


def _arrow(values: Array) -> pa.Array:
    """As LeRobot stores them: one number bare, a vector as a list of fixed size, and more axes as nested lists."""
    column = pa.array(values.ravel())
    if values.ndim == 2 and values.shape[1] > 1:
        return pa.FixedSizeListArray.from_arrays(column, values.shape[1])
    for size in reversed(values.shape[1:] if values.ndim > 2 else ()):
        column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size), column)
    return column


def _under(prefix: str, entries: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in entries.items()}


def _plain(stats: Arrays) -> dict[str, Any]:
    return {name: values.tolist() for name, values in stats.items()}
