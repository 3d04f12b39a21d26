"""Building a config from a preset or a TOML file, and overrides."""

import difflib
import functools
import json
import tomllib
import typing
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from headrace import agent_config, off_policy_config, plugins, realtime_config
from headrace import config as sections
from headrace.agent_config import AgentConfig
from headrace.config import Config
from headrace.errors import InputError
from headrace.realtime_config import RealtimeConfig

Keys: TypeAlias = dict[str, Any]
"""Values by dotted key. None unsets a key."""
RunConfig: TypeAlias = Config | AgentConfig | RealtimeConfig

MAX_FILE_BYTES = 2**20
_PRESETS = resources.files("headrace") / "presets"
_IMPLIED = {"grpo": ("model.", "sampler.", "agent.", "tasks."), "smoothrl": ("base.", "timing.")}
ALGORITHMS: dict[str, tuple[str, type[sections.Staleness]]] = {
    "ppo": ("headrace.algorithms.ppo:PPO", sections.PPO),
    "appo": ("headrace.algorithms.ppo:APPO", sections.PPO),
    "sac": ("headrace.algorithms.off_policy:SAC", off_policy_config.SAC),
    "td3": ("headrace.algorithms.off_policy:TD3", off_policy_config.TD3),
    "flashsac": ("headrace.algorithms.off_policy:FlashSAC", off_policy_config.FlashSAC),
    "smoothrl": ("headrace.algorithms.smoothrl:SmoothRL", realtime_config.SmoothRL),
    "grpo": ("headrace.algorithms.grpo:GRPO", agent_config.GRPO),
    "dapo": ("headrace.algorithms.grpo:GRPO", agent_config.DAPO),
    "dr-grpo": ("headrace.algorithms.grpo:GRPO", agent_config.DrGRPO),
    "gspo": ("headrace.algorithms.grpo:GRPO", agent_config.GSPO),
    "rloo": ("headrace.algorithms.grpo:GRPO", agent_config.RLOO),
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
    """Nested tables as dotted keys. Each entry of a free table is one value, however deep."""
    keys: Keys = {}
    for name, value in tables.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not key.startswith(free_tables()) and (value or key in _tables()):
            keys |= flatten(value, f"{key}.")
        else:
            keys[key] = str(value) if isinstance(value, Path) else value
    return keys


@functools.cache
def free_tables() -> tuple[str, ...]:
    """The start of each key whose name is the user's to choose, such as `env.kwargs.`."""
    return tuple(f"{key}." for key, field in all_fields().items() if typing.get_origin(field.annotation) is dict)


@functools.cache
def _tables() -> set[str]:
    return {key.rpartition(".")[0] for key in (*all_fields(), *free_tables())} - {""}


def _algorithm_name(keys: Keys) -> object:
    implied = (name for name, sections in _IMPLIED.items() if any(key.startswith(sections) for key in keys))
    return keys.get("algorithm.name", next(implied, "ppo"))


def override(keys: Keys, overrides: Keys) -> Keys:
    """`keys` with the overrides on top.

    Any `stop` key among them replaces all the earlier ones. Another algorithm keeps only the settings that it has,
    and brings its own defaults. Another model or base does not keep the revision.
    """
    if (name := overrides.get("algorithm.name")) and name != _algorithm_name(keys):
        before = ALGORITHMS.get(str(_algorithm_name(keys)))
        old, new = (
            {key: field.default for key, field in fields(settings)}
            for settings in (before[1] if before else sections.Algorithm, settings_class(name))
        )
        outdated = {key for key in keys if key not in new or (key in old and keys[key] == old[key] != new[key])}
        keys = {key: value for key, value in keys.items() if key not in outdated or not key.startswith("algorithm.")}
    if any(key.startswith("stop.") for key in overrides):
        keys = {key: value for key, value in keys.items() if not key.startswith("stop.")}
    for frozen in "model", "base":
        if overrides.get(f"{frozen}.id", keys.get(f"{frozen}.id")) != keys.get(f"{frozen}.id"):
            keys = {key: value for key, value in keys.items() if key != f"{frozen}.revision"}
    return keys | overrides


def build(keys: Keys) -> RunConfig:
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
    settings = settings_class(algorithm := _algorithm_name(keys))
    known = [key for key, _ in fields(settings)]
    for key in keys:
        named = next((start[:-1] for start in free_tables() if key.startswith(start)), key)
        if named in all_fields() and named not in known:
            raise InputError(f"{key} does not apply to the algorithm {algorithm}")
        if named not in known:
            close = difflib.get_close_matches(key.lower(), known, 1)
            raise InputError(f"unknown key {key!r}" + (f": did you mean {close[0]}?" if close else ""))
    tables["algorithm"] = _validate(settings, tables.get("algorithm", {}), "algorithm")
    config: RunConfig = _validate(_config_class(settings), tables)
    return config.resolved()


def from_json(text: str) -> RunConfig:
    """A config that was checked before. Its algorithm is not imported, so that one's own keys are loose extras."""
    tables = json.loads(text)
    if "model" in tables:
        return AgentConfig.model_validate(tables)
    return (RealtimeConfig if "timing" in tables else Config).model_validate(tables)


def settings_class(name: object) -> type[sections.Staleness]:
    if isinstance(name, str) and name in ALGORITHMS:
        return ALGORITHMS[name][1]
    if not isinstance(name, str) or ":" not in name:
        raise InputError(f"algorithm.name: unknown algorithm {name!r}: choose {', '.join(ALGORITHMS)}, or module:Class")
    settings = getattr(plugins.load(name, "algorithm.name"), "Settings", None)
    if not (isinstance(settings, type) and issubclass(settings, sections.Algorithm | agent_config.GroupAlgorithm)):
        raise InputError(
            f"algorithm.name: {name}.Settings must be a subclass of headrace.config.Algorithm, "
            "or of headrace.agent_config.GroupAlgorithm"
        )
    return settings


def _config_class(settings: type[sections.Staleness]) -> type[RunConfig]:
    if settings is realtime_config.SmoothRL:
        return RealtimeConfig
    return AgentConfig if issubclass(settings, agent_config.GroupAlgorithm) else Config


def _validate(model: type[BaseModel], values: Mapping[str, Any], *prefix: str) -> Any:
    try:
        return model.model_validate(values)
    except ValidationError as failure:
        error = failure.errors()[0]
        where, what = ".".join(map(str, (*prefix, *error["loc"]))), error["msg"].removeprefix("Value error, ")
        got = f", not {error['input']!r:.80}" if error["loc"] else ""
        raise InputError(f"{where}: {what[0].lower()}{what[1:]}{got}" if where else what) from None


def fields(algorithm: type[sections.Staleness]) -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key of a run with this algorithm, with its default and help."""
    for name, field in _config_class(algorithm).model_fields.items():
        section: Any = algorithm if name == "algorithm" else field.default_factory
        if section is None:
            yield name, field
        else:
            yield from ((f"{name}.{key}", inner) for key, inner in section.model_fields.items())


def kinds_of_keys() -> dict[str, dict[str, FieldInfo]]:
    """Every key, under the widest kind of run that has it with the same meaning."""

    def without(settings: type[sections.Staleness], *others: dict[str, FieldInfo]) -> dict[str, FieldInfo]:
        known = {(key, field.description) for keys in others for key, field in keys.items()}
        return {key: field for key, field in fields(settings) if (key, field.description) not in known}

    control = dict(fields(sections.Algorithm))
    agents = without(agent_config.GRPO, control)
    shared = without(agent_config.GRPO, agents)
    replayed = without(off_policy_config.OffPolicy, control)
    return {
        "every run": shared,
        "control": without(sections.Algorithm, shared),
        "ppo and appo": without(sections.PPO, control),
        "sac, td3 and flashsac": replayed,
        "sac and flashsac": without(off_policy_config.SAC, control, replayed),
        "td3": without(off_policy_config.TD3, control, replayed),
        "agents": agents,
        "real time": without(realtime_config.SmoothRL, shared),
    }


@functools.cache
def all_fields() -> dict[str, FieldInfo]:
    return {key: field for keys in kinds_of_keys().values() for key, field in keys.items()}


def to_keys(config: RunConfig) -> Keys:
    """Every key of the config, the unset ones too."""
    return flatten(config.model_dump(mode="json"))
