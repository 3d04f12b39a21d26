"""A run's directory: what is in it, and starting or resuming a run there."""

import json
import re
import secrets
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tomli_w

from headrace import checkpoints, configure
from headrace.config import Config
from headrace.configure import Keys
from headrace.errors import InputError

FORMAT = 1
_SHAPE_OF_WEIGHTS = "network.hidden", "network.activation", "network.factory", "network.normalise"
_FIXED_FOR_A_RUN = "env.id", "algorithm.name", "algorithm.batch_steps", "algorithm.segment_steps", *_SHAPE_OF_WEIGHTS


class RunDir:
    def __init__(self, path: str | Path) -> None:
        self.path = path = Path(path)
        self.config_file, self.manifest = path / "config.toml", path / "run.json"
        self.metrics, self.summary = path / "metrics.jsonl", path / "summary.json"
        self.tensorboard, self.logs, self.redis = path / "tensorboard", path / "logs", path / "redis"
        self.checkpoints, self.best = path / "checkpoints", path / "checkpoints" / "best"
        self.gateway = path / "gateway"

    @property
    def id(self) -> str:
        return str(self._read_manifest()["id"])

    def config(self) -> Config:
        self._read_manifest()
        return configure.build(configure.read(self.config_file) | {"run_dir": str(self.path)})

    def latest_checkpoint(self) -> Path | None:
        return checkpoints.latest(self.checkpoints)

    @classmethod
    def checkpoint_of(cls, path: str | Path, best: bool = False) -> tuple["RunDir", Path]:
        """The run at `path` and its latest checkpoint, or its best. `RUN/checkpoints/best` means the best too."""
        if Path(path).parts[-2:] == ("checkpoints", "best"):
            path, best = Path(path).parents[1], True
        run = cls(path)
        run._read_manifest()
        if checkpoint := checkpoints.latest(run.best if best else run.checkpoints):
            return run, checkpoint
        raise InputError(
            f"{path} has no best checkpoint: train with eval.every_steps" if best else f"{path} has no checkpoint yet"
        )

    def write_config(self, config: Config) -> None:
        """Without `run_dir`, so that the file can start another run, and the directory can move."""
        tables = config.model_dump(mode="json", exclude_none=True, exclude={"run_dir"})
        try:
            _replace(self.config_file, tomli_w.dumps(tables))
        except TypeError:
            raise InputError("env.kwargs cannot hold None, which TOML has no way to write") from None

    def write_summary(self, summary: dict[str, Any]) -> None:
        _replace(self.summary, json.dumps({"format": FORMAT} | summary, indent=2) + "\n")

    def discard(self) -> None:
        """Removes a run that never began, and leaves whatever else is in its directory."""
        for entry in self._entries():
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)
        if not any(self.path.iterdir()):
            self.path.rmdir()

    def _entries(self) -> list[Path]:
        return [entry for entry in vars(self).values() if entry.parent == self.path and entry != self.path]

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads(self.manifest.read_text())
        except (OSError, ValueError):
            raise InputError(f"there is no run in {self.path}") from None
        if manifest["format"] > FORMAT:
            raise InputError(f"the run in {self.path} was written by a newer Headrace")
        return manifest


def locate(source: str | Path | None, overrides: Keys) -> RunDir:
    """The directory of the run to resume: `run_dir`, or else the one whose config.toml is the source."""
    if path := ((configure.read(source) if source else {}) | overrides).get("run_dir"):
        return RunDir(str(path))
    if source and (beside := RunDir(Path(source).parent)).config_file == Path(source):
        return beside
    raise InputError("--resume needs --run-dir")


def create(source: str | Path | None, overrides: Keys) -> tuple[RunDir, Config]:
    """Starts a run's directory. One that holds a run already, or any file of ours, is never touched."""
    if source is None:
        raise InputError(f"name a preset ({', '.join(configure.preset_names())}) or a .toml file")
    keys = configure.read(source)
    config = configure.build(configure.override(keys, overrides))
    if config.init_from:
        _require_same(
            RunDir.checkpoint_of(config.init_from)[0].config(), config, _SHAPE_OF_WEIGHTS, "in init_from's run"
        )
        config = config.model_copy(update={"init_from": str(Path(config.init_from).absolute())})
    run_id = secrets.token_hex(8)
    name = re.sub(r"[^\w.-]", "_", (config.env.id or "outside").rpartition(":")[2])
    run = RunDir(config.run_dir or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{run_id[:4]}")
    taken = f"{run.path} already holds a run: add --resume to continue it, or choose another --run-dir"
    if clash := next((entry for entry in run._entries() if entry.exists()), None):
        raise InputError(taken if run.manifest.exists() else f"{clash} would be overwritten: choose another --run-dir")
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        with run.manifest.open("x") as file:  # of two launches at once, only one gets past this
            json.dump({"format": FORMAT, "id": run_id, "source": _source(source, keys)}, file, default=str)
    except OSError as error:
        raise InputError(taken if run.manifest.exists() else f"cannot create {run.path}: {error.strerror}") from None
    try:
        run.write_config(config)
    except InputError:
        run.discard()
        raise
    return run, config


def resumed_config(run: RunDir, source: str | Path | None, overrides: Keys) -> Config:
    """The run's own config, with the overrides, and with whatever has changed in the source since it began."""
    saved, began = run.config(), run._read_manifest()["source"]
    keys = configure.to_keys(saved)
    if source and Path(source).resolve() != run.config_file.resolve():
        now = _source(source, configure.read(source))
        if now["preset"] is None or now["preset"] != began["preset"]:
            changed = {key: value for key, value in now["keys"].items() if began["keys"].get(key) != value}
            if changed.keys() & {f"stop.{key}" for key in type(saved.stop).model_fields}:
                changed |= {key: value for key, value in now["keys"].items() if key.startswith("stop.")}
            keys = configure.override(keys, changed)
    config = configure.build(configure.override(keys, overrides))
    _require_same(saved, config, _FIXED_FOR_A_RUN, "in the run to resume")
    return config.model_copy(update={"init_from": saved.init_from})


def create_or_resume(source: str | Path | None, overrides: Keys, resume: bool) -> tuple[RunDir, Config]:
    """With `resume`, a run that does not exist yet is created, so that a pod can always use one command."""
    if not resume or not (run := locate(source, overrides)).manifest.exists():
        return create(source, overrides)
    run.write_config(config := resumed_config(run, source, overrides))
    return run, config


def _source(source: str | Path, keys: Keys) -> dict[str, Any]:
    preset = str(source).lower()
    return {"preset": preset if preset in configure.preset_names() else None, "keys": keys}


def _require_same(theirs: Config, ours: Config, keys: Iterable[str], where: str) -> None:
    old, new = configure.to_keys(theirs), configure.to_keys(ours)
    for key in keys:
        if old[key] != new[key]:
            raise InputError(f"{key} is {old[key]!r} {where}, and cannot change to {new[key]!r}")


def _replace(path: Path, text: str) -> None:
    """No reader ever sees half of the file."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
