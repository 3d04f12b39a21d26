"""What a sandbox needs of the place where its commands run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Limits:
    seconds: float = 20.0
    """Of wall time, for one command."""
    memory_bytes: int = 2**30
    disk_bytes: int = 2**28
    """For the workspace, and for any one file."""
    output_bytes: int = 2**20
    processes: int = 128
    """Threads count too."""


@dataclass(frozen=True)
class Result:
    status: int
    output: str
    """Standard output and standard error, as they came."""
    limit: str = ""
    """The limit that stopped the command, if one did."""

    def __str__(self) -> str:
        """As the model reads it."""
        note = f"[stopped at the {self.limit} limit]" if self.limit else self.status and f"[exit status {self.status}]"
        return "\n".join(filter(None, [self.output.rstrip("\n"), note or ""])) or "[no output]"


class Box(Protocol):
    """An isolated workspace that runs one command at a time."""

    async def run(self, command: Sequence[str], stdin: str, seconds: float) -> Result:
        """What the command does wrong is in the result. Only a fault of the box itself is raised."""

    async def close(self) -> None:
        """Ends every process and removes the workspace."""
