"""Which base a run has, and the terms that follow from its config. This does not load the base."""

import hashlib
import json
from importlib import resources
from pathlib import Path

from headrace.errors import InputError
from headrace.realtime.limits import mode_code
from headrace.realtime_config import Base, RealtimeConfig
from headrace.v1 import robot_pb2 as pb

BUILT_IN, WEIGHTS_FILE = "headrace:", "policy.safetensors"


def folder_of(base: Base) -> Path | None:
    """If it is a cloned policy."""
    if not base.id.startswith(BUILT_IN):
        return Path(base.id) if Path(base.id).is_dir() or ":" not in base.id else None
    shelf = Path(str(resources.files("headrace"))) / "presets" / "bases"
    known = {BUILT_IN + folder.name: folder for folder in sorted(shelf.iterdir())}
    if base.id not in known:
        raise InputError(f"base.id: Headrace comes with {', '.join(known)}, but not {base.id}")
    return known[base.id]


def pinned(base: Base) -> Base:
    """A cloned policy gets its hash as its revision, or is checked against the one that it has."""
    if not (folder := folder_of(base)):
        return base
    try:
        revision = hashlib.sha256((folder / WEIGHTS_FILE).read_bytes()).hexdigest()[:16]
    except OSError:
        raise InputError(f"base.id: {base.id} is not module:callable, a ws:// address, or a cloned policy") from None
    if base.revision not in (None, revision):
        raise InputError(f"base.id: the policy in {base.id} is not the one that base.revision names")
    return base.model_copy(update={"revision": revision})


def terms(config: RealtimeConfig) -> pb.Terms:
    base = config.base
    digest = hashlib.sha256(json.dumps(base.model_dump(), sort_keys=True).encode()).hexdigest()[:16]
    mode = mode_code(base.action_mode)
    return pb.Terms(rate_hz=config.timing.rate_hz, window=config.timing.window, mode=mode, base=digest)


def require_terms(ours: pb.Terms, theirs: pb.Terms) -> None:
    for what, run, given in (
        ("rate", ours.rate_hz, theirs.rate_hz),
        ("window", ours.window, theirs.window),
        ("action mode", *(_mode_name(one.mode) for one in (ours, theirs))),
        ("base policy", ours.base, theirs.base),
    ):
        if run != given:
            raise InputError(f"wrong {what}: the run's is {run}, but this is for {given}")


def _mode_name(code: pb.ActionMode.ValueType) -> str:
    name = pb.ActionMode.Name(code) if code in pb.ActionMode.values() else str(code)
    return name.removeprefix("ACTION_MODE_").lower()
