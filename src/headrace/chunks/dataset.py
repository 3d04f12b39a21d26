"""A run's archived episodes as a LeRobot dataset."""

from pathlib import Path

import numpy as np

from headrace import lerobot
from headrace.chunks import identity, recording
from headrace.chunks.archive import Archive
from headrace.chunks.shapes import Shapes
from headrace.realtime_config import RealtimeConfig
from headrace.v1.robot_pb2 import SOURCE_HUMAN


def write(config: RealtimeConfig, shapes: Shapes, archive: Archive, folder: Path) -> None:
    """All but the discarded ones. An image is recorded once a decision, so the video shows each for a window."""
    episodes = (recording.read(message, identity.terms(config), shapes) for message in archive)
    kept = (_demonstration(episode, config.base.prompt or "") for episode in episodes if not episode.discarded)
    lerobot.write(folder, kept, config.timing.rate_hz)


def _demonstration(episode: recording.Recorded, task: str) -> lerobot.Demonstration:
    issued = episode.sources > 0
    windows = list(zip(episode.observations, episode.later, issued.sum(1), strict=True))
    observations = {}
    for name, example in episode.observations[0].items():
        parts = [
            np.concatenate([first[name][None], later[name]]) if name in later else first[name][None].repeat(count, 0)
            for first, later, count in windows
        ]
        frames = np.concatenate(parts)
        observations[name.removeprefix("observation/").replace("/", ".")] = frames if example.ndim else frames[:, None]
    last = np.arange(issued.sum()) == issued.sum() - 1
    extras = {
        "next.reward": episode.rewards[issued].astype(np.float32),
        "next.done": last & episode.terminated,
        "next.success": last & bool(episode.success),
        "is_intervention": episode.sources[issued] == SOURCE_HUMAN,
        "source": episode.sources[issued].astype(np.int64),
    }
    return lerobot.Demonstration(observations, episode.issued[issued], task, extras)
