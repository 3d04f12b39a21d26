"""Refuses nonsense from an environment or an agent, before it can reach the model or a gradient."""

import json
import math
import reprlib
from numbers import Real
from typing import Any

import numpy as np

from headrace.agents.protocols import Outcome
from headrace.agents.user_code import Fault
from headrace.chat import ToolSchema

ROLES = "system", "developer", "user", "assistant", "tool"
MAX_REWARD = float(np.finfo(np.float32).max)

_FLAGS = bool, np.bool_
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def nonsense(cause: str, value: Any) -> Fault:
    return Fault(cause, f"got {reprlib.repr(value)}")


def outcome(result: Any) -> Outcome:
    if not isinstance(result, tuple) or not 1 <= len(result) <= len(Outcome._fields):
        raise nonsense(f"step returned {type(result).__name__}, not an Outcome", result)
    observation, reward, done, success = Outcome(*result)
    if not isinstance(reward, (float, Real, *_FLAGS)):
        raise nonsense("reward is not a number", reward)
    if not -MAX_REWARD <= (size := reward if isinstance(reward, int) else float(reward)) <= MAX_REWARD:
        raise nonsense("reward is not finite", size if isinstance(size, float) else math.inf)
    if not isinstance(done, _FLAGS):
        raise nonsense("done is not a bool", done)
    if success is not None and not isinstance(success, _FLAGS):
        raise nonsense("success is not a bool", success)
    return Outcome(observation, float(reward), bool(done), None if success is None else bool(success))


def message(value: Any) -> None:
    if not isinstance(value, dict) or value.get("role") not in ROLES:
        raise nonsense("message has no known role", value)
    if not isinstance(value.get("content"), str) and not (value.get("tool_calls") and value.get("content") is None):
        raise nonsense("message content is not text", value)
    _sendable("message", value)


def tools(value: Any) -> list[ToolSchema]:
    try:
        named = isinstance(value, list | tuple) and all(isinstance(tool["function"]["name"], str) for tool in value)
    except (TypeError, LookupError):
        named = False
    if not named:
        raise nonsense("tools is not a list of tool schemas", value)
    _sendable("tool schema", value)
    return list(value)


def _sendable(what: str, value: Any) -> None:
    try:
        _encode(value).encode()
    except UnicodeEncodeError:
        raise nonsense(f"{what} holds a lone surrogate", value) from None
    except (TypeError, ValueError, RecursionError):
        raise nonsense(f"{what} is not JSON", value) from None
