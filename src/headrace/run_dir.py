"""A run's directory: what is in it."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from headrace import checkpoints, configure
from headrace.configure import RunConfig
from headrace.errors import InputError

FORMAT = 1


class RunDir:
    def __init__(self, path: str | Path) -> None:
        self.path = path = Path(path)
        self.config_file, self.manifest = path / "config.toml", path / "run.json"
        self.metrics, self.summary = path / "metrics.jsonl", path / "summary.json"
        self.tensorboard, self.logs, self.redis = path / "tensorboard", path / "logs", path / "redis"
        self.checkpoints, self.best = path / "checkpoints", path / "checkpoints" / "best"
        self.gateway, self.endpoint = path / "gateway", path / "endpoint"
        self.transcripts, self.export, self.episodes = path / "transcripts", path / "export", path / "episodes"

    @property
    def id(self) -> str:
        return str(self.read_manifest()["id"])

    def config(self) -> RunConfig:
        self.read_manifest()
        return configure.build(configure.read(self.config_file) | {"run_dir": str(self.path)})

    def latest_checkpoint(self) -> Path | None:
        return checkpoints.latest(self.checkpoints)

    @classmethod
    def checkpoint_of(cls, path: str | Path, best: bool = False) -> tuple["RunDir", Path]:
        """The run at `path` and its latest checkpoint, or its best. `RUN/checkpoints/best` means the best too."""
        if Path(path).parts[-2:] == ("checkpoints", "best"):
            path, best = Path(path).parents[1], True
        run = cls(path)
        run.read_manifest()
        if checkpoint := checkpoints.latest(run.best if best else run.checkpoints):
            return run, checkpoint
        raise InputError(
            f"{path} has no best checkpoint: train with eval.every_steps" if best else f"{path} has no checkpoint yet"
        )

    def write_config(self, config: RunConfig) -> None:
        """Without `run_dir`, so that the file can start another run, and the directory can move."""
        tables = config.model_dump(mode="json", exclude_none=True, exclude={"run_dir"})
        try:
            _replace(self.config_file, tomli_w.dumps(tables))
        except TypeError:
            raise InputError("a table of arguments cannot hold None, which TOML has no way to write") from None

    def write_summary(self, summary: dict[str, Any]) -> None:
        _replace(self.summary, json.dumps({"format": FORMAT} | summary, indent=2) + "\n")

    def read_summary(self) -> dict[str, Any]:
        """Empty if there is none."""
        return json.loads(self.summary.read_text()) if self.summary.exists() else {}

    def discard(self) -> None:
        """Removes a run that never began, and leaves whatever else is in its directory."""
        for entry in self.entries():
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)
        with suppress(OSError):  # it holds other files, or is the working directory or a mount
            self.path.rmdir()

    def entries(self) -> list[Path]:
        return [entry for entry in vars(self).values() if entry.parent == self.path and entry != self.path]

    def read_manifest(self) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads(self.manifest.read_text())
            newer = manifest["format"] > FORMAT
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError(f"there is no run in {self.path}") from None
        if newer:
            raise InputError(f"the run in {self.path} was written by a newer Headrace")
        return manifest


def _replace(path: Path, text: str) -> None:
    """No reader ever sees half of the file."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
