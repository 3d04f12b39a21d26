"""Tasks and verifiers from reasoning-gym."""

import difflib
import inspect
import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from headrace.chat import Task
from headrace.errors import InputError, needs_extra, one_line

PREFIX = "reasoning-gym:"

_EVALUATES = re.compile(r"\b(eval|parse_expr|sympify)\(answer")
_FORMULA = re.compile(
    r"""(?:
        (?:a?(?:sin|cos|tan)h?|exp|log|ln|sqrt|pi|[A-Z]+|[a-z_])(?![A-Za-z_])  # no name that reaches a builtin
      | \d*\.\d+ | \d+                                                        # no attribute
      | [-+*/^()\[\],\s]                                                       # no string
    )*+""",
    re.ASCII | re.VERBOSE,
)
_POWER = re.compile(
    r"(\)?)\s*(?:\*\*|\^)\s*(?:(\()?-?(\d{1,2}|[a-z])(?(2)(?:/\d{1,2})?\))(?![\w(]|[\s.\d]*(?:\*\*|\^)))?"
)
_MAX_FORMULA, _MAX_EXPONENT = 2000, 1000


def _is_modest_formula(text: str) -> bool:
    """Whether working it out is sure to be quick: no list is multiplied, and every power is small, nested ones too."""
    if len(text) > _MAX_FORMULA or not _FORMULA.fullmatch(text) or ("*" in text and re.search(r"[\[,]", text)):
        return False
    powers = [(bracket, exponent) for bracket, _, exponent in _POWER.findall(text)]
    nested = math.prod(max(int(exponent), 1) for bracket, exponent in powers if bracket and exponent.isdigit())
    return all(exponent for _, exponent in powers) and nested <= _MAX_EXPONENT


class Puzzles:
    """One dataset, as a generator of tasks."""

    def __init__(self, key: str, source: str, kwargs: Mapping[str, Any]) -> None:
        with needs_extra("agents"):
            from reasoning_gym import factory  # type: ignore[import-untyped,unused-ignore]

        self._source, name = source, source.removeprefix(PREFIX)
        if name not in factory.DATASETS:
            nearest = ", ".join(difflib.get_close_matches(name, factory.DATASETS, cutoff=0))
            raise InputError(f"{key}: reasoning-gym has no {name!r}; the nearest are {nearest}")
        self._create = partial(factory.create_dataset, name, **{"seed": 0, **kwargs})
        try:
            self._dataset = self._create()
        except Exception as error:
            raise InputError(f"tasks.kwargs: {source} refuses them: {one_line(error)}") from error
        self._evaluates = bool(_EVALUATES.search(inspect.getsource(self._dataset.score_answer)))
        self.entry = lru_cache(maxsize=4096)(self._entry)
        """The verifier needs an entry as it was made, which JSON cannot always hold."""

    def __call__(self, seed: int) -> Task:
        entry = self.entry(seed)
        answer = json.loads(json.dumps(entry["answer"], default=str))
        return {"prompt": entry["question"], "answer": answer, "source": self._source}

    def _entry(self, seed: int) -> Any:
        try:
            return self._dataset[seed]
        except IndexError:  # a few datasets are finite
            return self._create(seed=seed, size=1)[0]

    def score(self, entry: dict[str, Any], text: str) -> tuple[float, bool]:
        _, opened, rest = text.rpartition("<answer>")
        answer = (rest.partition("</answer>")[0] if opened else text).strip()
        # Some verifiers run the answer as Python, in this process, so they are shown nothing but a formula.
        if self._evaluates and not _is_modest_formula(answer):
            return 0.0, False
        reward = float(self._dataset.score_answer(answer, entry))
        return reward, reward >= 1
