"""A dataset's folder, read an episode at a time."""

import io
import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from headrace.codec import Array, Arrays
from headrace.errors import InputError
from headrace.lerobot.layout import (
    BOOKKEEPING,
    CAMERA,
    EPISODES,
    INFO,
    OBSERVATION,
    TASKS,
    VERSION,
    Demonstration,
    blaming,
)
from headrace.lerobot.video import Player

_NUMBERS = ("float", "int", "uint", "bool")


class Dataset:
    """Leaves out what a `Demonstration` has no place for: depth maps, text observations, and other vectors."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder = Path(folder)
        with blaming(folder / INFO):
            self._info = info = json.loads((folder / INFO).read_bytes())
            if (version := info["codebase_version"]) != VERSION:
                hint = ": convert it with LeRobot's convert_dataset_v21_to_v30" if str(version) < VERSION else ""
                raise InputError(f"{folder / INFO} is of LeRobot format {version!r}, and only {VERSION} is read{hint}")
            self.fps = float(info["fps"])
            if not 0 < self.fps < math.inf:
                raise InputError(f"{folder / INFO}: fps must be positive, and is {self.fps}")
            self._features = info["features"]
            self._observations, self._extras = _chosen(self._features, folder / INFO)
            self._videos = [key for key in self._observations.values() if self._features[key]["dtype"] == "video"]
            if not (total := info["total_episodes"]):
                raise InputError(f"{folder / INFO}: the dataset has no episodes")
        self._rows = [row for path in (folder / EPISODES).glob("chunk-*/file-*.parquet") for row in self._listed(path)]
        if len(self._rows) != total:
            raise InputError(f"{folder / EPISODES} lists {len(self._rows)} episodes, and {INFO} says {total!r}")
        self._rows.sort(key=lambda row: row["index"])
        with blaming(folder / TASKS):
            tasks = _table(folder / TASKS).to_pydict()
            # The text is a pandas index, which older releases leave unnamed.
            self._tasks = dict(zip(tasks["task_index"], tasks.get("__index_level_0__") or tasks["task"], strict=True))

    def __len__(self) -> int:
        return len(self._rows)

    def episodes(self, shrink: Callable[[Array], Array] | None = None) -> Iterator[Demonstration]:
        """In order. `shrink` maps each decoded image [H, W, 3] to a smaller one before it is kept."""
        path, table = None, None
        with ExitStack() as stack:
            players = {key: stack.enter_context(closing(Player(self.fps))) for key in self._videos}
            for row in self._rows:
                with blaming(row["data"]):
                    if table is None or path != row["data"]:
                        path, table = row["data"], _table(row["data"])
                    frames = table.filter(table["episode_index"].to_numpy() == row["index"])
                    columns = self._columns(frames, row)
                    with blaming(self._folder / TASKS):
                        task = self._tasks[columns["task_index"][0].item()]
                for key in self._observations.values():
                    if key in players:
                        video, start = row[key]
                        images = players[key].play(video, start + columns["timestamp"].astype(np.float64))
                        columns[key] = _stacked(images, len(frames), shrink, video)
                    elif key not in columns:
                        columns[key] = _stacked(_pictures(frames, key, row["data"]), len(frames), shrink, row["data"])
                observations = {name: columns[key] for name, key in self._observations.items()}
                yield Demonstration(observations, columns["action"], task, {key: columns[key] for key in self._extras})

    def _columns(self, frames: pa.Table, row: dict[str, Any]) -> Arrays:
        """All of an episode but its images."""
        where = f"{row['data']}: episode {row['index']}"
        if not 0 < len(frames) == row["length"]:
            raise InputError(f"{where} has {len(frames)} frames, and {EPISODES} says {row['length']}")
        columns = {key: _array(frames, key, (), where) for key in ("timestamp", "task_index", *self._extras)}
        for key in ("action", *self._observations.values()):
            if not _is_camera(self._features[key]):
                columns[key] = _array(frames, key, tuple(self._features[key]["shape"]) or (1,), where)
        return columns

    def _listed(self, path: Path) -> Iterator[dict[str, Any]]:
        """Where each episode in this file of metadata is. A missing file shows now, and not hours into a run."""
        with blaming(path), pq.ParquetFile(path) as file:
            for row in file.read([name for name in file.schema_arrow.names if name[:6] != "stats/"]).to_pylist():
                index, length = int(row["episode_index"]), int(row["length"])
                found = {"index": index, "length": length, "data": self._path("data_path", row, "data")}
                for key in self._videos:
                    video = self._path("video_path", row, f"videos/{key}", video_key=key)
                    start, end = row[f"videos/{key}/from_timestamp"], row[f"videos/{key}/to_timestamp"]
                    if (count := round((end - start) * self.fps)) < length:  # or it would run into the next episode
                        raise InputError(f"{video} has too few frames: {count} for the {length} of episode {index}")
                    found[key] = video, start
                yield found

    def _path(self, template: str, row: dict[str, Any], prefix: str, **fields: str) -> Path:
        place = {name: row[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        with blaming(self._folder / INFO):
            path = Path(self._info[template].format(**place, **fields))
        # Links are not resolved: in the hub's cache every file is one, and points out of the folder.
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"{self._folder / INFO}: {template} leaves the dataset's folder, as {str(path)!r}")
        if not (self._folder / path).is_file():
            raise InputError(f"{self._folder / path} is missing")
        return self._folder / path


def _chosen(features: dict[str, Any], path: Path) -> tuple[dict[str, str], list[str]]:
    """The feature behind each observation's name, and the features that are extras."""
    if "action" not in features or len(features["action"]["shape"]) > 1:
        raise InputError(f"{path} needs a feature 'action' that is a vector, and has {list(features)}")
    observations: dict[str, str] = {}
    extras = []
    for key, feature in features.items():
        notes = (feature.get("info") or {}) | (feature.get("video_info") or {})
        if key in (*BOOKKEEPING, "action") or notes.get("is_depth_map") or notes.get("video.is_depth_map"):
            continue
        if not key.startswith(OBSERVATION):
            if feature["dtype"].startswith((*_NUMBERS, "string")) and feature["shape"] in ([], [1]):
                extras.append(key)
        elif _is_camera(feature) or feature["dtype"].startswith(_NUMBERS):
            name = key.removeprefix(CAMERA if _is_camera(feature) and key.startswith(CAMERA) else OBSERVATION)
            if observations.setdefault(name, key) != key:
                raise InputError(f"{path}: {observations[name]!r} and {key!r} would both be the observation {name!r}")
    return observations, extras


def _is_camera(feature: dict[str, Any]) -> bool:
    return feature["dtype"] in ("video", "image")


def _table(path: Path) -> pa.Table:
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read()


def _array(frames: pa.Table, key: str, shape: tuple[int, ...], where: str) -> Array:
    """A column as [T, *shape]: float32, or of its own type if `shape` is empty."""
    column = frames[key].combine_chunks()
    column = getattr(column, "storage", column)  # a matrix has a type of its own once `datasets` is imported
    while hasattr(column.type, "value_type") and not column.null_count and len(column.value_lengths().unique()) == 1:
        column = column.flatten()
    if column.null_count or len(column) != len(frames) * math.prod(shape):
        raise InputError(f"{where}: {key!r} does not have {math.prod(shape)} values in every frame")
    values = column.to_numpy(zero_copy_only=False).reshape(len(frames), *shape)
    with np.errstate(over="ignore"):
        array: Array = values.astype(np.float32 if shape else str if values.dtype == object else values.dtype)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"{where}: {key!r} is not finite in frame {np.argwhere(~np.isfinite(array))[0, 0]}")
    return array


def _pictures(frames: pa.Table, key: str, path: Path) -> Iterator[Array]:
    with blaming(path):
        for cell in frames[key]:
            yield np.array(Image.open(io.BytesIO(cell["bytes"].as_py()), formats=("PNG", "JPEG")).convert("RGB"))


def _stacked(images: Iterator[Array], count: int, shrink: Callable[[Array], Array] | None, path: Path) -> Array:
    """Copies each as it comes: a shrunken image may be a view that keeps the whole one alive."""
    for frame, image in enumerate(map(shrink, images) if shrink else images):
        if frame == 0:
            stack = np.empty((count, *image.shape), image.dtype)
        if image.shape != stack.shape[1:]:
            raise InputError(f"{path}: an episode's images change shape, from {stack.shape[1:]} to {image.shape}")
        stack[frame] = image
    return stack
