"""Building a config from a preset or a TOML file, and overrides."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from headrace import config as sections
from headrace import plugins
from headrace.config import Config
from headrace.errors import InputError

Keys: TypeAlias = dict[str, Any]
"""Values by dotted key. None unsets a key."""

MAX_FILE_BYTES = 2**20
_PRESETS = resources.files("headrace") / "presets"
ALGORITHMS = {
    "ppo": ("headrace.algorithms.ppo:PPO", sections.PPO),
    "appo": ("headrace.algorithms.ppo:APPO", sections.PPO),
}
"""The built-in ones, and their settings, which can be checked without importing JAX."""


def preset_names() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in _PRESETS.iterdir() if file.name.endswith(".toml"))


def read(source: str | Path) -> Keys:
    """The keys of a preset, or of a TOML file on top of the preset that its `preset` key names."""
    if isinstance(source, str) and source.lower() in preset_names():
        return _parse(_PRESETS.joinpath(f"{source.lower()}.toml").read_bytes(), source)
    path = Path(source)
    if path.suffix.lower() != ".toml" and not path.is_file():
        raise InputError(f"unknown preset {str(source)!r}: choose {', '.join(preset_names())}, or a .toml file")
    try:
        with path.open("rb") as file:
            return _parse(file.read(MAX_FILE_BYTES + 1), str(source))
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from None


def _parse(data: bytes, name: str) -> Keys:
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{name} is larger than 1 MiB")
    try:
        keys = flatten(tomllib.loads(data.decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid TOML: {error}") from None
    if (preset := keys.pop("preset", None)) is None:
        return keys
    if str(preset).lower() not in preset_names():
        raise InputError(f"{name}: unknown preset {preset!r}: choose {', '.join(preset_names())}")
    return override(read(preset), keys)


def flatten(tables: Mapping[str, Any], prefix: str = "") -> Keys:
    """Nested tables as dotted keys. Each of an environment's own arguments is one value, however deep."""
    keys: Keys = {}
    for name, value in tables.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not key.startswith("env.kwargs.") and (value or key in _tables()):
            keys |= flatten(value, f"{key}.")
        else:
            keys[key] = str(value) if isinstance(value, Path) else value
    return keys


def _tables() -> set[str]:
    return {"env.kwargs", *(key.partition(".")[0] for key, _ in fields() if "." in key)}


def override(keys: Keys, overrides: Keys) -> Keys:
    """`keys` with the overrides on top.

    Any `stop` key among them replaces all the earlier ones, and another algorithm keeps only the settings it has.
    """
    if (name := overrides.get("algorithm.name")) and name != keys.get("algorithm.name", "ppo"):
        known = dict(fields(settings_class(name)))
        keys = {key: value for key, value in keys.items() if key in known or not key.startswith("algorithm.")}
    if any(key.startswith("stop.") for key in overrides):
        keys = {key: value for key, value in keys.items() if not key.startswith("stop.")}
    return keys | overrides


def build(keys: Keys) -> Config:
    """The checked config, with the algorithm's own settings in full."""
    tables: dict[str, Any] = {}
    for key, value in keys.items():
        *parents, name = key.split(".", 2)
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: {parent} is a table, and cannot also be given a value")
        if key in _tables():
            raise InputError(f"{key} is a table: set one of its keys, as in {key}.NAME")
        table[name] = value
    algorithm = tables.get("algorithm", {})
    settings = settings_class(algorithm.get("name", "ppo"))
    known = [key for key, _ in fields(settings)]
    for key in keys:
        if key not in known and not key.startswith("env.kwargs."):
            close = difflib.get_close_matches(key.lower(), known, 1)
            raise InputError(f"unknown key {key!r}" + (f": did you mean {close[0]}?" if close else ""))
    tables["algorithm"] = _validate(settings, algorithm, "algorithm")
    config: Config = _validate(Config, tables)
    resolved = config.algorithm.model_copy(update={"segment_steps": config.segment_steps})
    return config.model_copy(update={"algorithm": resolved})


def settings_class(name: object) -> type[sections.Algorithm]:
    if isinstance(name, str) and name in ALGORITHMS:
        return ALGORITHMS[name][1]
    if not isinstance(name, str) or ":" not in name:
        raise InputError(f"algorithm.name: unknown algorithm {name!r}: choose {', '.join(ALGORITHMS)}, or module:Class")
    settings = getattr(plugins.load(name, "algorithm.name"), "Settings", None)
    if not (isinstance(settings, type) and issubclass(settings, sections.Algorithm)):
        raise InputError(f"algorithm.name: {name}.Settings must be a subclass of headrace.config.Algorithm")
    return settings


def _validate(model: type[BaseModel], values: Mapping[str, Any], *prefix: str) -> Any:
    try:
        return model.model_validate(values)
    except ValidationError as failure:
        error = failure.errors()[0]
        where, what = ".".join(map(str, (*prefix, *error["loc"]))), error["msg"].removeprefix("Value error, ")
        got = f", not {error['input']!r:.80}" if error["loc"] else ""
        raise InputError(f"{where}: {what[0].lower()}{what[1:]}{got}" if where else what) from None


def fields(algorithm: type[sections.Algorithm] = sections.PPO) -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key, with its default and help."""
    for name, field in Config.model_fields.items():
        section: Any = algorithm if name == "algorithm" else field.default_factory
        if section is None:
            yield name, field
        else:
            yield from ((f"{name}.{key}", inner) for key, inner in section.model_fields.items())


def to_keys(config: Config) -> Keys:
    """Every key of the config, the unset ones too."""
    return flatten(config.model_dump(mode="json"))
