"""A run's episodes, kept for good: each is a serialised `Recording`, in a file that is numbered in turn."""

import os
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from headrace.errors import InputError
from headrace.realtime.spool import sync_folder
from headrace.v1.robot_pb2 import Recording


class Archive:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = {path.stem.partition("_")[2]: path for path in sorted(folder.glob("*_*.binpb"))}

    def __iter__(self) -> Iterator[Recording]:
        for path in list(self._files.values()):
            try:
                yield Recording.FromString(path.read_bytes())
            except (OSError, DecodeError):
                raise InputError(f"the episode {path} is damaged: move it out of its folder to go on") from None

    def add(self, name: str, block: bytes) -> bool:
        """Returns once it is on the disk: false if it was there already."""
        if name in self._files:
            return False
        self._folder.mkdir(exist_ok=True)
        with (draft := self._folder / f".{name}.draft").open("wb") as file:
            file.write(block)
            file.flush()
            os.fsync(file.fileno())
        self._files[name] = draft.rename(self._folder / f"{len(self._files):08d}_{name}.binpb")
        sync_folder(self._folder)
        return True
