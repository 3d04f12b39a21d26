"""A Gymnasium environment with discrete actions, played as text."""

import json
import random
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map

from headrace import envs
from headrace.agents.protocols import Environment, Outcome
from headrace.agents.user_code import inline
from headrace.chat import Task
from headrace.errors import InputError

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def factory(env_id: str, kwargs: Mapping[str, Any]) -> Callable[[Task], Environment]:
    """`instructions` and `action_names` are for the model. The other arguments go to the environment."""
    kwargs = dict(kwargs)
    instructions, names = kwargs.pop("instructions", None), kwargs.pop("action_names", None)
    size = kwargs.pop("map_size", 8) if kwargs.get("map_name") == "random" else None
    if size is not None:
        if not isinstance(size, int) or not 2 <= size <= 64:
            raise InputError("env.kwargs.map_size must be a whole number from 2 to 64")
        kwargs["map_name"] = None
    with envs.make(env_id, kwargs) as env:
        space, inner = env.action_space, env.unwrapped
    if not isinstance(space, gym.spaces.Discrete):
        raise InputError(f"env.id: {env_id} cannot be played as text: its actions are {space}, not Discrete")
    kind = _FrozenLake if type(inner) is FrozenLakeEnv else _Game
    if kind is _Game and env.spec is not None and "ansi" in inner.metadata.get("render_modes", ()):
        kwargs.setdefault("render_mode", "ansi")
    actions = range(int(space.start), int(space.start + space.n))
    if names is None:
        names = ["left", "down", "right", "up"] if kind is _FrozenLake else list(map(str, actions))
    moves = dict(zip((str(name).lower() for name in names), actions, strict=False)) if isinstance(names, list) else {}
    if len(moves) != len(actions) or len(names) != len(actions):
        raise InputError(f"env.kwargs.action_names: {env_id} needs a list of {len(actions)} different names")

    @inline
    def lake(task: Task) -> Environment:
        # Gymnasium would draw a random map unseeded, and a group's episodes would each get another.
        drawn = {"desc": generate_random_map(size, seed=task["seed"])} if size else {}
        return _FrozenLake(env_id, drawn | kwargs, moves, instructions, task)

    return lake if kind is _FrozenLake else partial(_Game, env_id, kwargs, moves, instructions)


class _Game:
    must_move = True
    """Where each move has a cost, naming none would otherwise be the best play."""

    def __init__(
        self, env_id: str, kwargs: dict[str, Any], moves: dict[str, int], instructions: str | None, task: Task
    ) -> None:
        self.env = envs.make(env_id, kwargs)
        self._id, self._moves, self._instructions, self._seed = env_id, moves, instructions, task["seed"]
        self._chance = random.Random(self._seed)
        self._how = f"Reply with one move: {', '.join(moves)}."
        self._move = re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, sorted(moves, key=len, reverse=True)))})(?!\w)")

    def reset(self) -> str:
        observation, _ = self.env.reset(seed=self._seed)
        return f"{self._instructions or self.rules()} {self._how}\n\n{self.show(observation)}"

    def step(self, reply: str) -> Outcome:
        """The last move that the reply names is the one that is made."""
        named, notice = self._move.findall(reply.lower()), ""
        if not named:
            notice = f"That is not a move. {self._how}\n"
            if not self.must_move:
                return Outcome(notice.strip())
            named = [self._chance.choice(list(self._moves))]
            notice += f"One was made for you: {named[0]}\n\n"
        observation, reward, terminated, truncated, info = self.env.step(self._moves[named[-1]])
        shown = notice + self.show(observation)
        return Outcome(shown, float(reward), bool(terminated or truncated), self.success(info))

    def close(self) -> None:
        self.env.close()

    def rules(self) -> str:
        return f"You are playing {self._id}. Earn as much reward as you can."

    def show(self, observation: Any) -> str:
        text = f"Observation: {json.dumps(observation, default=lambda array: array.tolist())}"
        return f"{_COLOURS.sub('', str(self.env.render())).strip()}\n{text}" if self.env.render_mode == "ansi" else text

    def success(self, info: dict[str, Any]) -> bool | None:
        return bool(info["is_success"]) if "is_success" in info else None


class _FrozenLake(_Game):
    must_move = False

    @property
    def _lake(self) -> Any:
        return self.env.unwrapped

    @inline
    def reset(self) -> str:
        return super().reset()

    @inline
    def step(self, reply: str) -> Outcome:
        return super().step(reply)._replace(success=bool(self._lake.desc.flat[self._lake.s] == b"G"))

    @inline
    def close(self) -> None:
        super().close()

    def rules(self) -> str:
        slips = any(0 < way[0] < 1 for moves in self._lake.P.values() for way in moves[0])
        return (
            "You are P, on a frozen lake. Reach the goal G. The ice . is safe, and a hole H ends the game. "
            "A move takes you one square, and the edge stops you."
        ) + (" The ice is slippery: you may slide to either side instead." if slips else "")

    def show(self, observation: Any) -> str:
        squares = [square.decode() if square in (b"G", b"H") else "." for square in self._lake.desc.flat]
        squares[observation] = "P"
        width = self._lake.ncol
        return "\n".join(" ".join(squares[start : start + width]) for start in range(0, len(squares), width))
