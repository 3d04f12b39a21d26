"""Comparing an ONNX model, as onnxruntime runs it, with the policy that it was made from."""

from collections.abc import Mapping

import jax
import numpy as np
import onnxruntime

from headrace.codec import Array, Arrays
from headrace.errors import HeadraceError, one_line
from headrace.models.features import Encoder
from headrace.policy import Policy
from headrace.spaces import Leaf

ROWS = 64
_TOLERANCE = 1e-3  # of an action's size
_MAX_TIES = 1  # rows in which rounding may tip a choice the other way
_MAX_SPAN = 1e3  # wider bounds say nothing of the usual values


def largest_difference(model: bytes, policy: Policy, names: Mapping[str, str]) -> float:
    """In the actions' own units, with observations in one batch and one at a time. A mismatch is an error."""
    observations = _observations(policy)
    with jax.default_matmul_precision("highest"):  # an accelerator otherwise rounds more than onnxruntime does
        expected = policy.act(observations)
    largest = 0.0
    for batch in ROWS, 1:
        actions = _run(model, observations, list(expected), names, batch)
        for key, leaf in policy.spaces.action.items():
            if not np.isfinite(expected[key]).all():
                raise HeadraceError(f"nothing was exported, as the policy's {names[key]} is not finite")
            difference = np.abs(actions[key].astype(float) - expected[key])
            if not _agree(difference, expected[key], leaf):
                raise HeadraceError(
                    f"nothing was exported, as the ONNX model's {names[key]} differs from the policy's "
                    f"by {difference.max():.3g}, in batches of {batch}"
                )
            largest = max(largest, float(difference.max()))
    return largest


def _agree(difference: Array, expected: Array, leaf: Leaf) -> bool:
    if leaf.whole:
        return bool(difference.reshape(ROWS, -1).any(1).sum() <= _MAX_TIES)
    size = np.minimum(leaf.high.astype(float) - leaf.low, max(1, np.abs(expected).max()))
    return bool((difference <= _TOLERANCE * size + 2 * np.spacing(np.abs(expected))).all())


def _run(model: bytes, observations: Arrays, keys: list[str], names: Mapping[str, str], batch: int) -> Arrays:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # its errors reach us as exceptions
    feeds = (
        {names[key]: array[start : start + batch] for key, array in observations.items()}
        for start in range(0, ROWS, batch)
    )
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        results = [session.run([names[key] for key in keys], feed) for feed in feeds]
    except Exception as error:
        raise HeadraceError(f"nothing was exported, as onnxruntime refuses the model: {one_line(error)}") from error
    return dict(zip(keys, map(np.concatenate, zip(*results, strict=True)), strict=True))


def _observations(policy: Policy) -> Arrays:
    """Like those of training, where the normaliser remembers them. Others would only saturate the network."""
    random, spaces = np.random.default_rng(0), policy.spaces
    observations = {key: _within_bounds(leaf, random) for key, leaf in spaces.sensed.items()}
    images = Encoder(spaces, normalise=False).example(spaces).images
    boxes = {key: leaf for key, leaf in spaces.sensed.items() if not leaf.discrete and key not in images}
    ends, moments = np.cumsum([leaf.low.size for leaf in boxes.values()]), policy.weights.get("normaliser", {})
    if boxes and np.shape(moments.get("mean")) == (ends[-1],):
        usual = random.normal(moments["mean"], np.sqrt(moments["variance"]), (ROWS, ends[-1]))
        for (key, leaf), values in zip(boxes.items(), np.split(usual, ends[:-1], axis=1), strict=True):
            observations[key] = values.reshape(ROWS, *leaf.shape).clip(leaf.low, leaf.high).astype(leaf.dtype)
    return observations


def _within_bounds(leaf: Leaf, random: np.random.Generator) -> Array:
    shape, low, high = (ROWS, *leaf.shape), leaf.low.astype(float), leaf.high.astype(float)
    if leaf.dtype != np.float32:
        return random.integers(leaf.low, leaf.high, shape, leaf.dtype, endpoint=True)
    narrow, centre = high - low < _MAX_SPAN, np.clip(0, low + 1, high - 1)
    values = random.uniform(np.where(narrow, low, centre - 1), np.where(narrow, high, centre + 1), shape)
    return values.astype(np.float32)
