"""A run's progress, read from its metrics: live in a terminal, and as plain lines anywhere else."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from headrace.configure import RunConfig
from headrace.run_dir import RunDir

_LINE_SECONDS = 5.0


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{1 if abs(value) >= 10 else 2}f}"


def describe(row: dict[str, Any]) -> str:
    """One line for a row of metrics.jsonl, or for a summary."""
    parts = [f"{row['seconds']:.1f} s", f"{row['env_steps']:,} steps", f"return {_number(row['mean_return'])}"]
    if "success_rate" in row:
        parts.append(f"success {row['success_rate']:.0%}")
    rate = (
        f"{_number(row['episodes_per_second'])} episodes/s"
        if "endings" in row
        else f"{row['steps_per_second']:,.0f} steps/s"
    )
    parts += [rate, f"learner busy {row['learner_busy']:.0%}"]
    if failed := sum(row.get("endings", {}).get(status, 0) for status in ("failed", "timed_out")):
        parts.append(f"{failed:,} episodes failed")
    if dropped := sum(row["ledger"]["dropped"].values()):
        parts.append(f"{dropped:,} items dropped")
    return ", ".join(parts)


class Display:
    def __init__(self, run: RunDir, config: RunConfig, quiet: bool) -> None:
        self._run, self._config, self._quiet = run, config, quiet
        self._read = run.metrics.stat().st_size if run.metrics.exists() else 0
        self._printed = float("-inf")
        self._bar: Any = None
        self.latest: dict[str, Any] | None = None

    def __enter__(self) -> Self:
        if sys.stdout.isatty() and not self._quiet:
            from rich import progress

            text = progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(progress.BarColumn(12), text, auto_refresh=False, transient=True)
            waiting = "starting" if self._config.env.count else "waiting for outside environments"
            self._task = self._bar.add_task(waiting, total=None)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if bar := self._bar:
            with self._writing():
                bar.stop()
            self._bar = None

    def say(self, text: str) -> None:
        with self._writing():
            if self._bar:
                self._bar.console.print(text, markup=False, highlight=False, soft_wrap=True)
            elif not self._quiet:
                print(text, flush=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A closed terminal or pipe must not cost the run its checkpoint, so output just ends."""
        try:
            yield
        except OSError:
            with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), sys.stdout.fileno())

    def refresh(self) -> None:
        before = self.latest
        for row in self._new_rows():
            if "eval" in row:
                self.say(f"evaluation at {row['env_steps']:,} steps: return {_number(row['eval']['mean_return'])}")
            else:
                self.latest = row
        if self.latest is None or self.latest is before:
            return
        if self._bar:
            limits = self._config.stop.model_dump(exclude_none=True, exclude={"mean_return"})
            done = max((self.latest[key] / limit for key, limit in limits.items()), default=0)
            total = 1 if limits else None
            self._bar.update(self._task, description=describe(self.latest), completed=done, total=total)
            with self._writing():
                self._bar.refresh()
        elif time.monotonic() - self._printed >= _LINE_SECONDS:
            self._printed = time.monotonic()
            self.say(describe(self.latest))

    def _new_rows(self) -> list[dict[str, Any]]:
        if not self._run.metrics.exists():
            return []
        with self._run.metrics.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        return [json.loads(line) for line in lines]
