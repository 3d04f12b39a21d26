"""The run's curves: metrics.jsonl, and the same numbers for TensorBoard."""

import asyncio
import json
import math
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from headrace import configure
from headrace.run_dir import RunDir


class MetricsLog:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._unflushed: list[tuple[float, Mapping[str, Any]]] = []
        self._board: Any = None
        self._thread = ThreadPoolExecutor(1)

    def write(self, row: Mapping[str, Any]) -> None:
        """Appends one row, which must have `env_steps`. JSON has no NaN, so one becomes null."""
        row = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in row.items()
        }
        with self._run.metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")
        self._unflushed.append((time.time(), row))

    async def flush_board(self) -> None:
        """Brings TensorBoard up to date."""
        rows, self._unflushed = self._unflushed, []
        await asyncio.shield(asyncio.wrap_future(self._thread.submit(self._add_to_board, rows)))

    async def close(self) -> None:
        await self.flush_board()
        if self._board:
            self._board.close()

    def _add_to_board(self, rows: list[tuple[float, Mapping[str, Any]]]) -> None:
        if rows and self._board is None:
            from tensorboardX import SummaryWriter  # slow to import, so kept off the way to the first update

            self._board = SummaryWriter(str(self._run.tensorboard), flush_secs=5)
        for when, row in rows:
            curves = {name: value for name, value in row.items() if name != "unscored_by_cause"}
            for name, value in configure.flatten(curves).items():
                if isinstance(value, int | float):
                    self._board.add_scalar(name.replace(".", "/"), value, row["env_steps"], when)
