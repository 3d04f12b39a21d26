"""Tasks and verifiers from reasoning-gym."""

import difflib
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from headrace.chat import Task
from headrace.errors import InputError, needs_extra, one_line

PREFIX = "reasoning-gym:"


class Puzzles:
    """One dataset, as a generator of tasks."""

    def __init__(self, key: str, source: str, kwargs: Mapping[str, Any]) -> None:
        with needs_extra("agents"):
            from reasoning_gym import factory  # type: ignore[import-untyped,unused-ignore]

        self._source, name = source, source.removeprefix(PREFIX)
        if name not in factory.DATASETS:
            nearest = ", ".join(difflib.get_close_matches(name, factory.DATASETS, cutoff=0))
            raise InputError(f"{key}: reasoning-gym has no {name!r}; the nearest are {nearest}")
        try:
            self._dataset = factory.create_dataset(name, **{"seed": 0, **kwargs})
        except Exception as error:
            raise InputError(f"tasks.kwargs: {source} refuses them: {one_line(error)}") from error
        self.entry = lru_cache(maxsize=4096)(self._dataset.__getitem__)
        """The verifier needs an entry as it was made, which JSON cannot always hold."""

    def __call__(self, seed: int) -> Task:
        entry = self.entry(seed)
        answer = json.loads(json.dumps(entry["answer"], default=str))
        return {"prompt": entry["question"], "answer": answer, "source": self._source}

    def score(self, entry: dict[str, Any], text: str) -> tuple[float, bool]:
        _, opened, rest = text.rpartition("<answer>")
        reward = float(self._dataset.score_answer((rest.partition("</answer>")[0] if opened else text).strip(), entry))
        return reward, reward >= 1
