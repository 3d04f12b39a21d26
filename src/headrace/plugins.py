"""Users' own code, named by import path."""

import pkgutil
from typing import Any

from headrace.errors import InputError, one_line


def load(path: str, key: str) -> Any:
    """The object that `module:name` names. `key` is the config key that gave the path."""
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:
        raise InputError(f"{key}: cannot import {path!r}: {one_line(error)}") from error
