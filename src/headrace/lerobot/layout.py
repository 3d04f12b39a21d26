"""What reading and writing agree on: an episode, and the format's names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import av
import pyarrow as pa

from headrace.codec import Array
from headrace.errors import InputError, one_line

VERSION = "v3.0"
INFO = "meta/info.json"
TASKS = "meta/tasks.parquet"
EPISODES = "meta/episodes"
OBSERVATION = "observation."
CAMERA = "observation.images."
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")


@dataclass(frozen=True)
class Demonstration:
    """One episode of T frames."""

    observations: dict[str, Array]
    """Images are uint8 [T, H, W, 3]. Other arrays are float32, with at least one axis after T."""
    actions: Array
    """float32 [T, d]"""
    task: str = ""
    extras: dict[str, Array] = field(default_factory=dict)
    """Other columns, each [T], by their LeRobot names, such as "next.reward"."""


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turns whatever a missing or damaged file raises inside the block into a line that names it."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except KeyError as error:
        raise InputError(f"{path} lacks an entry: {one_line(error).removeprefix('KeyError: ')}") from error
    except (OSError, ValueError, TypeError, IndexError, AttributeError, av.FFmpegError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read: {one_line(error)[:200]}") from error
