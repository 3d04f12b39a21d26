"""Users' own code, named by import path."""

import os
import pkgutil
import sys
from typing import Any

from headrace.errors import InputError, one_line


def child_python(module: str) -> tuple[list[str], dict[str, str]]:
    """The command and variables that run a module in a process that imports just what this one does."""
    return [sys.executable, "-P", "-u", "-m", module], {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def load(path: str, key: str) -> Any:
    """The object that `module:name` names. `key` is the config key that gave the path."""
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:
        raise InputError(f"{key}: cannot import {path!r}: {one_line(error)}") from error
