"""Numbered tasks, the same in every process, with some held out for evaluation."""

import asyncio
import datetime
import decimal
import hashlib
import json
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace import plugins
from headrace.agents import checks, rewards, task_files
from headrace.agents.reasoning import PREFIX, Puzzles
from headrace.agents.user_code import Fault, is_inline, on_thread
from headrace.chat import Task
from headrace.errors import HeadraceError, InputError, one_line

if TYPE_CHECKING:
    from headrace.agent_config import AgentConfig

PROMPT_KEYS = "prompt", "question", "problem", "messages"
MAX_TASK_BYTES = 2**20
MAX_DRAWS = 100_000


class Tasks:
    """`task(number, held_out)` is a pure function of those and the config. Making this reads and checks the sources."""

    def __init__(self, config: "AgentConfig", training: bool = True) -> None:
        self._config = config
        self._quick = True
        self._generating = threading.Lock()  # a generator may seed Python's global random state
        self._puzzles: dict[str, Puzzles] = {}
        settings = config.tasks
        share = 0.0 if settings.eval_source else settings.held_out
        self._unseen: set[float] = set()  # the prompts of `eval_source`, if that is a file
        held_out = settings.eval_source and self._sides("tasks.eval_source", settings.eval_source, 0.0)[0]
        self._training, self._held_out = self._sides("tasks.source", settings.source, share)
        self._held_out = held_out or self._held_out
        if settings.kwargs and isinstance(self._training, list) and isinstance(self._held_out, list):
            raise InputError("tasks.kwargs is for a generator, but the tasks come from a file")
        self.held_out_count = len(self._held_out) if isinstance(self._held_out, list) else None
        """None if there is no end to them."""
        self.verifier: rewards.Reward | None = self._verify if self._puzzles else None
        """The reward that comes with the tasks."""
        self._order = lru_cache(maxsize=4)(self._shuffled)
        if training:
            self.draw(0, False)
        if settings.eval_source or config.eval.every_steps:
            self.draw(0, True)

    async def task(self, number: int, held_out: bool = False) -> Task:
        """As `draw`, without holding up the event loop."""
        if self._quick:
            return self.draw(number, held_out)
        try:
            async with asyncio.timeout(self._config.env.step_timeout):
                task: Task = await on_thread(partial(self.draw, number, held_out))
        except TimeoutError:
            self._generating = threading.Lock()  # the call that hangs may never let go of the old one
            raise HeadraceError("tasks.source: the generator gave no task within env.step_timeout") from None
        return task

    def draw(self, number: int, held_out: bool = False) -> Task:
        side = self._held_out if held_out else self._training
        seed = partial(_seed, self._config.seed, number, held_out)
        if not isinstance(side, list):
            with self._generating:
                return side(seed)
        if not side and not held_out:
            raise InputError("tasks.eval_source has every prompt of tasks.source, so none is left to train on")
        if not side:
            raise InputError("no task is held out: set tasks.eval_source, or tasks.held_out with two or more prompts")
        epoch, place = divmod(number, len(side))
        return {"seed": seed(0), **json.loads(side[place if held_out else self._order(epoch, len(side))[place]])}

    def _shuffled(self, epoch: int, count: int) -> Any:
        return np.random.default_rng([self._config.seed, epoch]).permutation(count)

    def _verify(self, task: Task, text: str) -> Any:
        if puzzles := self._puzzles.get(str(task.get("source"))):
            with self._generating:
                entry = puzzles.entry(task["seed"])
            return puzzles.score(entry, text)
        return rewards.exact(task, text)

    def _sides(self, key: str, source: str | None, share: float) -> tuple["_Side", "_Side"]:
        """The training side and the held-out one."""
        if source is None:
            return _bare, _bare
        path, kwargs = Path(source).expanduser(), self._config.tasks.kwargs
        if ":" not in source or path.suffix.lower() in task_files.SUFFIXES or path.exists():
            rows = self._read(key, path)
            if key == "tasks.eval_source":
                self._unseen = {position for position, _ in rows}
            else:
                rows = [row for row in rows if row[0] not in self._unseen]
            return _split(rows, share) if rows else ([], [])
        generate: Callable[[int], Any]
        if source.startswith(PREFIX):
            generate = self._puzzles[source] = Puzzles(key, source, kwargs)
        elif callable(function := plugins.load(source, key)):
            generate = partial(function, **kwargs)
        else:
            raise InputError(f"{key}: {source} is not a function")
        self._quick &= is_inline(generate)
        side = partial(self._generate, key, generate, share)
        return partial(side, False), partial(side, True) if share else []

    def _read(self, key: str, path: Path) -> list[tuple[float, bytes]]:
        found = []
        try:
            for place, row in task_files.rows(path):
                try:
                    task = self._normalised(row)
                    found.append((_position(task), _encoded(task)))
                except (ValueError, TypeError, RecursionError) as error:
                    raise ValueError(f"{place}: {error}") from None
        except (ValueError, OSError) as error:
            raise InputError(f"{key}: {path}: {getattr(error, 'strerror', None) or error}") from None
        if not found:
            raise InputError(f"{key}: {path} holds no tasks")
        return found

    def _generate(
        self, key: str, generate: Callable[[int], Any], share: float, held_out: bool, seed: Callable[[int], int]
    ) -> Task:
        # A side with its fair share of the prompts is missed this many times with a chance of e^-30.
        draws = int(min(30 / share if held_out else 1000, MAX_DRAWS))
        for attempt in range(draws):
            try:
                task = self._normalised(generate(seed(attempt)))
                if ((position := _position(task)) < share) == held_out and position not in self._unseen:
                    return {"seed": seed(attempt), **json.loads(_encoded(task))}
            except (Exception, SystemExit) as error:
                raise InputError(f"{key}: the task of seed {seed(attempt)}: {one_line(error)}") from error
        raise InputError(
            f"{key}: none of {draws} generated prompts is {'held out' if held_out else 'left for training'}: "
            "it has too few different ones, so change tasks.held_out or set tasks.eval_source"
        )

    def _normalised(self, row: Any) -> Task:
        """With `prompt` and `answer` under those names, and all that the run will need of them checked."""
        if not isinstance(row, dict):
            raise ValueError(f"a task must be an object with named columns, not {type(row).__name__}")
        settings, env = self._config.tasks, self._config.env
        posed = env.id in (None, "task", "tools") and bool(env.count or self._config.eval.every_steps)
        compared = env.reward in ("exact", "number") or (posed and env.reward is None and not self._verified(row))
        task = dict(row)
        _rename(task, "prompt", settings.prompt_key, PROMPT_KEYS, posed)
        _rename(task, "answer", settings.answer_key, ("answer",), compared)
        if "prompt" in task:
            task["prompt"] = _prompt(task["prompt"])
        if env.reward == "number":
            rewards.numeric_answer(task["answer"])
        elif compared and isinstance(task["answer"], list | dict):
            raise ValueError("the answer must be text or a number, unless env.reward is a function of your own")
        if "seed" in task:
            if not str(task["seed"]).strip().isdecimal():
                raise ValueError(f"the seed must be a whole number, not {task['seed']!r}")
            task["seed"] = int(task["seed"])
        return task

    def _verified(self, row: Task) -> bool:
        return str(row.get("source")) in self._puzzles


_Side = list[bytes] | Callable[[Callable[[int], int]], Task]
"""Tasks as JSON, or a function that makes one from a series of seeds."""


def _bare(seed: Callable[[int], int]) -> Task:
    return {"seed": seed(0)}


def _rename(task: Task, name: str, chosen: str | None, usual: tuple[str, ...], needed: bool) -> None:
    wanted = (chosen,) if chosen else usual
    columns = {str(column).strip().lower(): column for column in task}
    column = next((each if each in task else columns[each.lower()] for each in wanted if each.lower() in columns), None)
    if column is None:
        if needed or chosen:
            names = ", ".join(map(repr, list(task)[:20]))
            raise ValueError(f"no column {' or '.join(map(repr, wanted))} among {names}: set tasks.{name}_key")
        return
    task[name] = value = task.pop(column)
    if needed and (value is None or (isinstance(value, str) and not value.strip())):
        raise ValueError(f"its {column!r} is empty")


def _prompt(prompt: Any) -> Any:
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, list) or not prompt:
        raise ValueError(f"the prompt must be text or a list of chat messages, not {prompt!r:.40}")
    # Parquet gives each message every field that any has.
    prompt = [{k: v for k, v in each.items() if v is not None} if isinstance(each, dict) else each for each in prompt]
    try:
        for message in prompt:
            checks.message(message)
    except Fault as fault:
        raise ValueError(f"in the prompt, a {fault.cause}: {fault.detail}") from None
    return prompt


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    raise TypeError(f"a task holds only JSON values, not {type(value).__name__}")


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain).encode


def _encoded(task: Task) -> bytes:
    encoded = _encode(task).encode()
    if len(encoded) > MAX_TASK_BYTES:
        raise ValueError("the task is larger than 1 MiB")
    return encoded


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())


def _seed(run_seed: int, number: int, held_out: bool, attempt: int) -> int:
    """Below 2^31. Held-out tasks have the odd ones."""
    return _hash(f"{run_seed} {number} {attempt}") % 2**30 * 2 + held_out


def _position(task: Task) -> float:
    """Where in [0, 1) a task's prompt falls, or the whole task if it has none. The lowest are held out."""
    prompt = task.get("prompt", task)
    return (
        _hash(prompt.strip() if isinstance(prompt, str) else json.dumps(prompt, sort_keys=True, default=_plain)) / 2**48
    )


def _split(rows: list[tuple[float, bytes]], share: float) -> tuple[list[bytes], list[bytes]]:
    rows.sort()
    lowest, highest = rows[0][0], rows[-1][0]
    training: list[bytes] = []
    held_out: list[bytes] = []
    for position, task in rows:
        held = share > 0 and position != highest and (position < share or position == lowest)
        (held_out if held else training).append(task)
    return training, held_out
