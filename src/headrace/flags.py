"""Config keys as command-line flags."""

import json
import textwrap
import tomllib
import typing
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from headrace.configure import Keys, all_fields, free_tables, kinds_of_keys
from headrace.errors import InputError


def parse(arguments: Sequence[str]) -> Keys:
    """Reads `--section.key VALUE` and `--section.key=VALUE`. A `-` may stand for the `_` in a key."""
    words: dict[str, list[str]] = {}
    values = None
    for argument in arguments:
        if argument.startswith("--"):
            key, equals, value = argument[2:].partition("=")
            values = words[key if key.startswith(free_tables()) else key.replace("-", "_")] = [value] if equals else []
        elif values is None:
            raise InputError(f"unexpected argument {argument!r}: flags look like --section.key VALUE")
        else:
            values.append(argument)
    types = {key: field.annotation for key, field in all_fields().items()}
    return {key: _value(key, values, types.get(key)) for key, values in words.items()}


def _value(key: str, words: list[str], annotation: Any) -> Any:
    if annotation == tuple[str, ...]:
        return [] if [word.lower() for word in words] == ["none"] else words
    if typing.get_origin(annotation) is tuple:
        return " ".join(words).strip("[]()").replace(",", " ").split()
    if not words and annotation in (bool, bool | None, None):
        return True
    if len(words) != 1:
        raise InputError(f"--{key} takes one value, but got {len(words)}")
    if words[0].lower() == "none":
        return None
    if annotation is None or f"{key}." in free_tables():  # nothing tells its type, so it has to show it
        literal = words[0].lower() if words[0].lower() in ("true", "false") else words[0]
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(f"value = {literal}")["value"]
    return words[0]


def help_text() -> str:
    lines = ["A preset may set other defaults. `none` unsets a key."]
    for kind, keys in kinds_of_keys().items():
        lines.append(f"\nconfig keys for {kind}:")
        for key, field in keys.items():
            default = "" if field.default in (None, {}, (), "") else f" Default: {json.dumps(field.default)}."
            text = f"{field.description}{default}".replace("`", "")
            lines += textwrap.wrap(text, 100, initial_indent=f"  --{key}".ljust(32), subsequent_indent=" " * 32)
    return "\n".join(lines)
