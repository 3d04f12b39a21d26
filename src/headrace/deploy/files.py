"""The files of a control run's export: `policy.onnx` and `manifest.json`."""

import json
import math
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from headrace import envs
from headrace.codec import Array
from headrace.deploy import check, graph, operators, tracing
from headrace.errors import InputError
from headrace.policy import Policy
from headrace.spaces import Leaf, Spaces

FORMAT = 1


def write(policy: Policy, folder: Path) -> None:
    """Makes the folder, once the model is known to agree with the policy."""
    spaces, environment = policy.spaces, _environment(policy)
    names = _names(spaces.sensed, "obs") | _names(spaces.action, "action")
    model = operators.translate(tracing.trace(policy.traceable, spaces.sensed), names).SerializeToString()
    manifest = {
        "format": FORMAT,
        "env_id": policy.config.env.id,
        "algorithm": policy.config.algorithm.name,
        "updates": policy.updates,
        "opset": graph.OPSET,
        "inputs": [_describe(names[key], leaf) for key, leaf in spaces.sensed.items()],
        "outputs": [_describe(names[key], leaf) for key, leaf in spaces.action.items()],
        "check": {"observations": check.ROWS, "largest_difference": check.largest_difference(model, policy, names)},
        "environment": environment,
    }
    folder.mkdir()
    (folder / "policy.onnx").write_bytes(model)
    (folder / "manifest.json").write_text(json.dumps(_strict(manifest), indent=2) + "\n")


def _names(leaves: Mapping[str, Leaf], root: str) -> dict[str, str]:
    return {key: root if len(leaves) == 1 else key for key in leaves}


def _describe(name: str, leaf: Leaf) -> dict[str, Any]:
    def bound(array: Array) -> Any:
        return array.flat[0] if (array == array.flat[0]).all() else array

    return {
        "name": name,
        "path": leaf.path,
        "dtype": leaf.dtype.name,
        "shape": [graph.BATCH, *leaf.shape],
        "low": bound(leaf.low),
        "high": bound(leaf.high),
    }


def _environment(policy: Policy) -> Any:
    """What the environment's `manifest()` returns, if there is one."""
    if policy.config.env.id is None:
        return None
    with closing(envs.factory_of(policy.config.env)()) as env:
        if not env.has_wrapper_attr("manifest") or not callable(describe := env.get_wrapper_attr("manifest")):
            return None
        # A model file that was edited since the training would describe another robot.
        policy.spaces.require_same(Spaces(env.observation_space, env.action_space))
        return _strict(envs.blamed(describe))


def _strict(value: Any) -> Any:
    """In JSON's own types, which have no infinity or NaN."""
    match value:
        case np.ndarray() | np.generic():
            return _strict(value.tolist())
        case Mapping():
            return {str(key): _strict(inner) for key, inner in value.items()}
        case list() | tuple():
            return list(map(_strict, value))
        case float():
            return value if math.isfinite(value) else None
        case str() | int() | None:
            return value
    raise InputError(f"the environment's manifest() holds a {type(value).__name__}, which JSON cannot")
