"""Episodes on the robot's own disk, from their first window until they are stored."""

import fcntl
import os
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from headrace.errors import InputError
from headrace.v1.robot_pb2 import Recording

_HEADER = struct.Struct("<II")  # a piece's length and its CRC-32
_SUFFIX = ".spool1"


class Spool:
    """A file for each episode, which is locked while it is being written. Several robots may share a folder."""

    def __init__(self, folder: Path, durable: bool = True) -> None:
        self.folder, self._durable = folder, durable
        self._file: BinaryIO | None = None
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise InputError(f"cannot make the spool {folder}: {error.strerror}") from None
        if not os.access(folder, os.W_OK):
            raise InputError(f"cannot write to the spool {folder}")

    def append(self, piece: Recording) -> None:
        if not self._file:
            draft = self.folder / f"{time.time_ns()}-{piece.episode}"
            self._file = draft.open("xb")
            fcntl.flock(self._file, fcntl.LOCK_EX)
            draft.rename(draft.with_suffix(_SUFFIX))  # so that it is never seen without its lock
            if self._durable:
                sync_folder(self.folder)
        data = piece.SerializeToString()
        self._file.write(_HEADER.pack(len(data), zlib.crc32(data)) + data)
        self._file.flush()
        if self._durable:
            os.fsync(self._file.fileno())

    def end_episode(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def finished(self) -> list[Path]:
        """Oldest first. One whose writer died counts, as an episode that was cut short."""
        found = []
        for path in sorted(self.folder.glob(f"*{_SUFFIX}")):
            with suppress(BlockingIOError, FileNotFoundError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                found.append(path)
        return found


def pieces(path: Path) -> Iterator[Recording]:
    """Up to any that a crash tore. There are none if another robot has stored the file meanwhile."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if not length or zlib.crc32(data := file.read(length)) != checksum:
                return
            yield Recording.FromString(data)


def sync_folder(folder: Path) -> None:
    """Makes the names of its files survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
