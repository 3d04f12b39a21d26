"""Checkpoints: orbax directories, named by their number of updates.

Each holds `state`, the algorithm's arrays by path, and `notes`, a JSON record of everything else.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.errors import InputError, one_line

if TYPE_CHECKING:
    from headrace.codec import Arrays
    from headrace.spaces import Spaces

FORMAT = 1


@dataclass(frozen=True)
class Notes:
    version: int
    spaces: "Spaces | None"
    """Of a control run."""
    progress: dict[str, Any]
    scores: dict[str, float] | None
    """Of its evaluation, if it is kept as the best."""


def _finished(folder: Path) -> list[Path]:
    """Oldest first. orbax writes under another name, and renames once it is done."""
    return sorted((path for path in folder.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name))


def latest(folder: Path) -> Path | None:
    return next(reversed(_finished(folder)), None)


def save(folder: Path, state: "Arrays", notes: Notes, keep: int) -> None:
    """Adds a checkpoint, and then removes all but `keep` of those in the folder."""
    import orbax.checkpoint as ocp  # slow to import, so kept off the way to the first update
    from google.protobuf import json_format

    path = folder.absolute() / str(notes.progress["updates"])
    others = [other for other in _finished(folder) if other.name != path.name]
    # The same number of updates is the same state, except among the best: those may precede a rollback.
    if notes.scores or not path.exists():
        spaces = notes.spaces and json_format.MessageToDict(notes.spaces.to_proto())
        record = vars(notes) | {"format": FORMAT, "spaces": spaces}
        parts = ocp.args.Composite(state=ocp.args.PyTreeSave(state), notes=ocp.args.JsonSave(record))
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            checkpointer.save(path, parts, force=True)
    for old in others[: max(0, len(others) - keep + 1)]:
        old.rename(old.with_suffix(".removed"))  # first, so that half of one is never taken for a checkpoint
    for unfinished in folder.glob("[0-9]*.*"):  # those, and what an earlier kill left
        shutil.rmtree(unfinished)


def load_notes(path: Path) -> Notes:
    from google.protobuf import json_format

    from headrace.spaces import Spaces
    from headrace.v1 import space_pb2

    try:
        record = json.loads((path / "notes" / "metadata").read_text())
    except (OSError, ValueError) as error:
        raise InputError(f"the checkpoint {path} is damaged: {one_line(error)}") from None
    if record.pop("format") > FORMAT:
        raise InputError(f"the checkpoint {path} was written by a newer Headrace")
    spaces = record["spaces"] and Spaces.from_proto(json_format.ParseDict(record["spaces"], space_pb2.Spaces()))
    return Notes(**record | {"spaces": spaces})


def load_state(path: Path) -> "Arrays":
    import numpy as np
    import orbax.checkpoint as ocp

    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            return {name: np.asarray(array) for name, array in checkpointer.restore(path.absolute() / "state").items()}
    except Exception as error:
        raise InputError(f"the checkpoint {path} is damaged: {one_line(error)[:300]}") from None


def load_weights(path: Path) -> "Arrays":
    """The part of the state that collectors act with."""
    return {name.removeprefix("actor/"): array for name, array in load_state(path).items() if name.startswith("actor/")}
