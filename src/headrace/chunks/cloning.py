"""`headrace clone`: fitting a chunk policy to demonstrations."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax

from headrace.chunks.cloned import IMAGE_SIDE, ClonedPolicy
from headrace.chunks.shapes import shrink
from headrace.codec import Array
from headrace.errors import InputError, needs_extra
from headrace.spaces import Spaces

_SAMPLE_SIZE, _STEPS_AT_A_TIME, _LEARNING_RATE = 256, 20, 3e-3


def clone(
    dataset: str | Path,
    folder: str | Path,
    *,
    horizon: int = 32,
    steps: int = 20_000,
    hidden: Sequence[int] = (128, 128),
    observations: Sequence[str] = (),
    seed: int = 0,
) -> dict[str, Any]:
    """Clones every episode of a LeRobot dataset into `folder`, which a run can then name as its `base.id`.

    The policy sees the `observations` that are named, or else all of them, and gives `horizon` actions.
    Returns the number of `episodes` and `frames`, and `error`: the RMS for each part of an action, on its own data.
    """
    with needs_extra("realtime"):
        from headrace.lerobot import Dataset
    if not 2 <= horizon <= 1024 or steps < 1 or not hidden or min(hidden) < 1 or not 0 <= seed < 2**32:
        raise InputError(
            "horizon must be from 2 to 1,024, steps and each width at least 1, and seed from 0 to 2^32 - 1"
        )
    if Path(folder).exists() and (not Path(folder).is_dir() or any(Path(folder).iterdir())):
        raise InputError(f"{folder} would be overwritten: choose a new folder")
    source = Dataset(Path(dataset))
    episodes = list(source.episodes(partial(shrink, side=IMAGE_SIDE)))
    names = list(observations or episodes[0].observations)
    if unknown := [name for name in names if name not in episodes[0].observations]:
        raise InputError(f"{dataset} has no observation {unknown[0]!r}: it has {', '.join(episodes[0].observations)}")
    seen = {name: np.concatenate([episode.observations[name] for episode in episodes]) for name in names}
    actions, lengths = np.concatenate([e.actions for e in episodes]), [len(e.actions) for e in episodes]
    boxes = {name: _box(array.shape[1:], array.dtype) for name, array in seen.items()}
    spaces = Spaces(gym.spaces.Dict(dict(boxes)), _box((horizon, actions.shape[1]), actions.dtype))

    policy = ClonedPolicy(spaces, source.fps, tuple(hidden))
    data = {f"obs/{name}": array for name, array in seen.items()}, actions, np.repeat(np.cumsum(lengths), lengths)
    error = _fit(policy, *data, steps, seed)
    policy.save(Path(folder))
    return {"episodes": len(episodes), "frames": len(actions), "error": error.tolist()}


def _box(shape: tuple[int, ...], dtype: Any) -> gym.spaces.Box:
    return gym.spaces.Box(0, 255, shape, np.uint8) if dtype == np.uint8 else gym.spaces.Box(-np.inf, np.inf, shape)


def _fit(policy: ClonedPolicy, seen: dict[str, Array], actions: Array, ends: Array, steps: int, seed: int) -> Array:
    """Sets the policy's weights. `ends` has, for each frame, where its episode ends. Returns the final RMS errors."""
    weights, random = policy.init(jax.random.key(seed)), np.random.default_rng(seed)
    weights["outputs"] |= {"mean": actions.mean(0), "variance": actions.var(0)}
    vectors = {key: array[None] for key, array in seen.items() if array.dtype != np.uint8}
    take_in: Any = jax.vmap(
        lambda rows: policy.encoder.update(weights["inputs"], rows, "all"), axis_name="all", out_axes=None
    )
    weights["inputs"] = take_in(vectors) if vectors else {}
    optimiser = optax.adam(optax.warmup_cosine_decay_schedule(0, _LEARNING_RATE, steps // 50, steps + 1), b2=0.99)
    spread = actions.std(0) + 1e-4

    def loss(params: Any, rows: Any) -> tuple[jax.Array, jax.Array]:
        observed, wanted, inside = rows
        squares = jnp.square(policy.predict(weights | {"params": params}, observed) - wanted)
        # Slots after an episode's end repeat its last action, and count for little.
        weighted = (jnp.where(inside, 1.0, 0.02) * squares / np.square(spread)).mean()
        return weighted, (squares * inside).sum((0, 1)) / inside.sum()

    def descend(state: Any, rows: Any) -> tuple[Any, jax.Array]:
        gradients, errors = jax.grad(loss, has_aux=True)(state[0], rows)
        changes, adam = optimiser.update(gradients, state[1])
        return (optax.apply_updates(state[0], changes), adam), errors

    state, run = (weights["params"], optimiser.init(weights["params"])), jax.jit(partial(jax.lax.scan, descend))
    for _ in range(-(-steps // _STEPS_AT_A_TIME)):
        starts = random.integers(len(actions), size=(_STEPS_AT_A_TIME, _SAMPLE_SIZE))
        slots, end = starts[..., None] + np.arange(policy.spaces.action["action"].shape[0]), ends[starts][..., None]
        observed = {key: array[starts] for key, array in seen.items()}
        state, errors = run(state, (observed, actions[np.minimum(slots, end - 1)], (slots < end)[..., None]))
    policy.weights = weights | {"params": state[0]}
    rms: Array = np.sqrt(np.asarray(errors).mean(0))
    return rms
