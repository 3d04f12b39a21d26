"""A robot's episode: checked, as arrays, and as what it scored."""

import re
from typing import NamedTuple

import numpy as np

from headrace.chunks import identity
from headrace.chunks.shapes import Shapes, moderate
from headrace.codec import Array, Arrays
from headrace.errors import InputError
from headrace.realtime.robot import MAX_REWARD
from headrace.spaces import read_array
from headrace.v1 import robot_pb2 as pb
from headrace.v1.play_pb2 import Episode
from headrace.v1.tensor_pb2 import Tensor

MAX_BYTES = 500 * 10**6  # so that any episode fits in one Redis value
_DIFFERENCES_IN = {pb.ACTION_MODE_POSITION: 0, pb.ACTION_MODE_VELOCITY: 1, pb.ACTION_MODE_DELTA: 1}


class Recorded(NamedTuple):
    """An episode of W windows, the last of which is not trained on: it gives the final state and the plan."""

    observations: list[Arrays]  # at the first frame of each window
    later: list[Arrays]  # at its other frames, without images
    issued: Array  # [W, n, d]
    sources: Array  # [W, n], with 0 for a frame that was never issued
    rewards: Array  # [W, n], with the mark's
    proposals: list[tuple[Array, Array] | None]  # each reference and token
    terminated: bool
    success: bool | None
    discarded: bool
    message: pb.Recording


def require_fit(shapes: Shapes, window: int, max_windows: int) -> None:
    sizes = [leaf.low.size * (1 if leaf.dtype == np.uint8 else 4 * window) for leaf in shapes.leaves.values()]
    size = (max_windows + 1) * (
        sum(sizes) + 4 * shapes.token_size + window * (16 * shapes.width + 16) + 100 * len(sizes)
    )
    if size > MAX_BYTES:
        raise InputError(
            f"an episode could take {size / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:.0f} MB: "
            "lower timing.episode_seconds, or shrink the images"
        )


def read(message: pb.Recording, terms: pb.Terms, shapes: Shapes) -> Recorded:
    """Refuses whatever does not fit the run, or would spoil training."""
    identity.require_terms(terms, message.terms)
    n, windows = terms.window, message.windows
    if not re.fullmatch(r"[A-Za-z0-9-]{1,64}", message.episode):
        raise InputError("an episode's name must be up to 64 letters, digits and dashes")
    counts = [len(window.sources) for window in windows]
    whole, rest = divmod(sum(counts), n)
    expected = [n] * whole + [rest] * bool(rest)
    if not expected or counts not in (expected, [*expected, 0]):
        raise InputError(f"an episode needs windows of {n} frames, then at most a shorter one and an empty one")
    sources, rewards = np.zeros((len(windows), n), np.int32), np.zeros((len(windows), n))
    later, proposals = [], list[tuple[Array, Array] | None]()
    for number, (window, count) in enumerate(zip(windows, counts, strict=True)):
        if len(window.rewards) != count or not set(window.sources) <= set(pb.Source.values()) - {0}:
            raise InputError("each frame needs one known source, and one reward")
        sources[number, :count], rewards[number, :count] = window.sources[:], window.rewards[:]
        vectors = {name: leaf.shape for name, leaf in shapes.leaves.items() if leaf.dtype != np.uint8 and count}
        later.append({name: _numbers(window.later[name], name, count - 1, *shape) for name, shape in vectors.items()})
        proposals.append(_proposal(window.proposal, n, shapes) if window.HasField("proposal") else None)
    moderate(rewards, "a reward", MAX_REWARD)

    success = message.success if message.HasField("success") else None
    marked = message.mark in (pb.MARK_SUCCESS, pb.MARK_FAILURE)
    if marked:
        rewards.flat[sum(counts) - 1] += (message.mark == pb.MARK_SUCCESS) - bool(success)
        success = message.mark == pb.MARK_SUCCESS
    return Recorded(
        observations=[shapes.read_observation(window.observation) for window in windows],
        later=later,
        issued=np.array([_numbers(window.issued, "issued", n, shapes.width) for window in windows]),
        sources=sources,
        rewards=rewards,
        proposals=proposals,
        terminated=(message.terminated or marked) and not counts[-1],
        success=success,
        discarded=message.mark == pb.MARK_DISCARD,
        message=message,
    )


def _numbers(tensor: Tensor, name: str, *shape: int) -> Array:
    return moderate(read_array(tensor, name, shape), name)


def _proposal(message: pb.Proposal, n: int, shapes: Shapes) -> tuple[Array, Array]:
    token = _numbers(message.token, "token", shapes.token_size) if shapes.token_size else np.zeros(0, np.float32)
    return _numbers(message.reference, "reference", 2 * n, shapes.width), token


def scored(episode: Recorded, parts: Array) -> Episode:
    """The RMS acceleration and jerk are of the commanded position, in these `parts` of an action."""
    message, issued = episode.message, episode.sources > 0
    rate, mode = message.terms.rate_hz, message.terms.mode
    path = episode.issued[issued][:, parts].astype(np.float64) / (rate if mode == pb.ACTION_MODE_VELOCITY else 1)
    measures = {"human_share": (episode.sources[issued] == pb.SOURCE_HUMAN).mean(), "late_frames": message.late_frames}
    for name, order in ("rms_acceleration", 2), ("rms_jerk", 3):
        if (changes := np.diff(path, order - _DIFFERENCES_IN[mode], axis=0)).size:
            measures[name] = np.sqrt(np.square(changes).sum(1).mean()) * rate**order
    return Episode(
        total_reward=episode.rewards.sum(),
        steps=issued.sum(),
        success=episode.success,
        measures=measures,
        deadlines=sum(bool(window.sources) or window.missed for window in message.windows[1:]),
        missed_deadlines=sum(window.missed for window in message.windows),
        cause="discarded" * episode.discarded,
    )
