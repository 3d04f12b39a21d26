"""Headrace: reinforcement learning as four services that keep the learner fed."""

import importlib
from typing import TYPE_CHECKING, Any

from headrace.errors import HeadraceError, InputError, needs_extra

if TYPE_CHECKING:
    from headrace.chunks.cloning import clone
    from headrace.evaluation import evaluate
    from headrace.exporting import export
    from headrace.launcher.train import Result, train
    from headrace.policy import Policy, load_policy

__all__ = ["HeadraceError", "InputError", "Policy", "Result", "clone", "evaluate", "export", "load_policy", "train"]

_HOMES = {
    "train": "launcher.train",
    "Result": "launcher.train",
    "load_policy": "policy",
    "Policy": "policy",
    "evaluate": "evaluation",
    "clone": "chunks.cloning",
    "export": "exporting",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the base install works, and each service loads only what it needs."""
    if name not in _HOMES:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    with needs_extra("all"):
        return getattr(importlib.import_module(f"headrace.{_HOMES[name]}"), name)
