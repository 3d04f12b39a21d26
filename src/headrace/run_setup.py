"""Settling a run's directory and config, for a new run or a resumed one."""

import json
import re
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from headrace import configure
from headrace.agent_config import AgentConfig
from headrace.chunks import identity
from headrace.configure import Keys, RunConfig
from headrace.errors import InputError
from headrace.realtime_config import RealtimeConfig
from headrace.run_dir import FORMAT, RunDir

Source = str | Path | None
"""A preset's name, or a TOML file."""


def create(source: Source, overrides: Keys) -> tuple[RunDir, RunConfig]:
    """Starts a run's directory. One that holds a run already, or any file of ours, is never touched."""
    if source is None:
        raise InputError(f"name a preset ({', '.join(configure.preset_names())}) or a .toml file")
    config = configure.build(configure.override(configure.read(source), overrides))
    name = config.env.id or "outside"
    if isinstance(config, AgentConfig):
        config = _with_model_checked(config)
        name = Path(config.tasks.source).stem if config.tasks.source else name
    if isinstance(config, RealtimeConfig):
        config = config.model_copy(update={"base": identity.pinned(config.base)})
    if config.init_from:
        other = RunDir.checkpoint_of(config.init_from)[0].config()
        _require_same(other, config, config.WEIGHTS, "in init_from's run")
        config = config.model_copy(update={"init_from": str(Path(config.init_from).absolute())})
    run_id = secrets.token_hex(8)
    name = re.sub(r"[^\w.-]", "_", name.rpartition(":")[2])
    run = RunDir(config.run_dir or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{run_id[:4]}")
    taken = f"{run.path} already holds a run: add --resume to continue it, or choose another --run-dir"
    if clash := next((entry for entry in run.entries() if entry.exists()), None):
        raise InputError(taken if run.manifest.exists() else f"{clash} would be overwritten: choose another --run-dir")
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        with run.manifest.open("x") as file:  # of two launches at once, only one gets past this
            json.dump({"format": FORMAT, "id": run_id, "source": _record(source)}, file)
    except OSError as error:
        raise InputError(taken if run.manifest.exists() else f"cannot create {run.path}: {error.strerror}") from None
    try:
        run.write_config(config)
    except InputError:
        run.discard()
        raise
    return run, config


def locate(source: Source, overrides: Keys) -> RunDir:
    """The directory of the run to resume: `run_dir`, or else the one whose config.toml is the source."""
    if path := ((configure.read(source) if source else {}) | overrides).get("run_dir"):
        return RunDir(str(path))
    if source and (beside := RunDir(Path(source).parent)).config_file == Path(source):
        return beside
    raise InputError("--resume needs --run-dir")


def resume(run: RunDir, source: Source, overrides: Keys) -> RunConfig:
    """Applies to the run's own config whatever has changed in the source since its last launch, then the overrides."""
    saved, manifest = run.config(), run.read_manifest()
    keys, old = configure.to_keys(saved), manifest["source"]
    new = _record(source) if source and Path(source).resolve() != run.config_file.resolve() else old
    if new["preset"] is not None and new["preset"] == old["preset"]:
        new = old  # a preset changes only with Headrace itself, and a run keeps what it began with
    changed = {key for key in old["keys"] | new["keys"] if old["keys"].get(key) != new["keys"].get(key)}
    if any(key.startswith("stop.") for key in changed):
        changed |= {key for key in keys if key.startswith("stop.")}
    keys = {key: value for key, value in keys.items() if key not in changed}
    keys |= {key: value for key, value in new["keys"].items() if key in changed}
    config = configure.build(configure.override(keys, overrides)).model_copy(update={"init_from": saved.init_from})
    _require_same(saved, config, (*config.FIXED, *config.WEIGHTS), "in the run to resume")
    run.write_config(config)
    if changed:
        run.manifest.write_text(json.dumps(manifest | {"source": new}))  # in place: the launcher's lock is on it
    return config


def create_or_resume(source: Source, overrides: Keys, may_resume: bool) -> tuple[RunDir, RunConfig]:
    """A run to resume that does not exist yet is created, so that a pod can always use one command."""
    if may_resume and (run := locate(source, overrides)).manifest.exists():
        return run, resume(run, source, overrides)
    return create(source, overrides)


def _with_model_checked(config: AgentConfig) -> AgentConfig:
    """A model from the Hub is pinned to its commit, so that every service, and any resume, gets the same one."""
    from headrace.llm import architecture, folder

    if (positions := architecture.read(config.model).max_positions) < config.sampler.context_tokens:
        raise InputError(f"sampler.context_tokens: the model has only {positions} positions")
    return config.model_copy(update={"model": folder.pinned(config.model)})


def _record(source: str | Path) -> dict[str, Any]:
    preset = str(source).lower()
    keys = json.loads(json.dumps(configure.read(source), default=str))
    return {"preset": preset if preset in configure.preset_names() else None, "keys": keys}


def _require_same(theirs: RunConfig, ours: RunConfig, keys: Iterable[str], where: str) -> None:
    if type(theirs) is not type(ours):
        raise InputError(f"algorithm.name is {theirs.algorithm.name!r} {where}, which is another kind of run")
    for key in keys:
        section, name = key.split(".")
        before, after = (getattr(getattr(config, section), name, None) for config in (theirs, ours))
        if before != after:
            raise InputError(f"{key} is {json.dumps(before)} {where}, and cannot change to {json.dumps(after)}")
