"""SmoothRL on the learner: each update archives one episode, adds it to the replay, and trains for its decisions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from headrace import codec, compilation, trees
from headrace.algorithms import Metrics, State
from headrace.algorithms.smoothrl import Batch, SmoothRL
from headrace.chunks import identity, recording, rows
from headrace.chunks.archive import Archive
from headrace.chunks.shapes import Shapes
from headrace.codec import Array, Arrays
from headrace.realtime_config import RealtimeConfig
from headrace.services.learner.device import Device, Packed, Portion, if_finite
from headrace.services.learner.progress import Contents
from headrace.spaces import Spaces
from headrace.v1.play_pb2 import Episode
from headrace.v1.robot_pb2 import Recording

_ROUNDS = 4  # steps of the actor in one compiled call


class _Work(NamedTuple):
    snapshot: tuple[Arrays, Arrays]
    calls: list[tuple[Array, bool]]  # the rows of each, and whether it is for the critics alone


class RealtimeDevice(Device):
    """The networks are too small to gain from a split, so every device does the same work."""

    def __init__(self, config: RealtimeConfig, spaces: Spaces, version: int, folder: Path) -> None:
        compilation.choose_cpu_threads(
            spaces.observation_bytes <= 2048 and max(config.network.hidden, default=0) <= 128
        )
        super().__init__()
        self._config, self._shapes, self._terms = config, Shapes(spaces), identity.terms(config)
        self._settings = settings = config.algorithm
        self._algorithm, self._archive = SmoothRL(config, self._shapes), Archive(folder)
        self._rows = rows.Rows(self._algorithm.actor, settings.gamma, 1 + (settings.backup == "two-windows"))
        self._random, self._shape = (
            np.random.default_rng([config.seed, version]),
            (_ROUNDS, settings.actor_every, settings.sample_size),
        )
        self._episodes = self._owed = 0
        self._warm, self._version = False, version

    def restore(self, state: State) -> list[Episode]:
        """Reads the archive back into the replay, and returns what its episodes scored."""
        self._warm = bool(state["optimiser"]["critic"][0].count)
        return [self._take_in(message)[0] for message in self._archive]

    def keep(self, block: bytes) -> tuple[Recording, bool]:
        """Archives an episode. Returns it, and whether it is new."""
        message = Recording.FromString(block)
        return message, self._archive.add(message.episode, block)

    def compile(self, state: State) -> None:
        def update(state: State, batch: Batch, critics_alone: jax.Array) -> tuple[State, Metrics]:
            return if_finite(state, *self._algorithm.update(state, batch, critics_alone))

        situations = {key: np.stack([array, array]) for key, array in self._algorithm.actor.blank.items()}
        zero, human = np.zeros(1, np.float32), np.zeros((1, self._algorithm.actor.n), bool)
        decisions = {
            "here": np.zeros(1, int),
            "next": np.ones(1, int),
            "human": human,
            "reward": zero,
            "discount": zero,
        }
        example = rows.gather((situations, decisions), np.zeros(self._shape, int))
        spread = self._spread(update, (self._copied.spec,) * 3, self._copied.spec)
        self._program = spread.lower(state, example, np.False_).compile()

    def pack(self, portions: Sequence[Portion]) -> Packed:
        settings, ((block, _, _),) = self._settings, portions
        message, new = self.keep(block)
        # One that a resume has read from the archive is in the replay, and on the books, already.
        scores, decisions = self._take_in(message) if new else (Episode(), len(message.windows) - 1)
        snapshot, size, alone = self._rows.snapshot(), _ROUNDS * settings.actor_every, list[bool]()
        if snapshot[1] and self._episodes >= settings.warm_up_episodes:
            self._owed += settings.gradient_steps * decisions
            alone = [True] * (0 if self._warm else settings.warm_up_steps // size) + [False] * (self._owed // size)
            self._warm, self._owed = True, self._owed % size
        calls = [(self._random.integers(len(snapshot[1]["here"]), size=self._shape), flag) for flag in alone]
        oldest = min((w.proposal.version for w in message.windows if w.HasField("proposal")), default=self._version)
        return Packed(_Work(snapshot, calls), oldest, Contents(scores.steps, int(new)), [scores] * new)

    def serialise_weights(self, state: State) -> bytes:
        return codec.dumps(trees.flatten(state["actor"]))

    def _take_in(self, message: Recording) -> tuple[Episode, int]:
        """Its scores, and how many rows it gave."""
        episode = recording.read(message, self._terms, self._shapes)
        self._episodes += not episode.discarded
        return recording.scored(episode, self._algorithm.actor.free), 0 if episode.discarded else self._rows.add(
            episode
        )

    def _new_state(self, abstract: bool) -> State:
        return self._seeded(self._algorithm.init, self._config.seed, abstract)

    def _update(self, state: State, batch: _Work) -> tuple[State, Any]:
        metrics, skips = {}, []
        for chosen, critics_alone in batch.calls:
            state, metrics = self._program(state, rows.gather(batch.snapshot, chosen), np.bool_(critics_alone))
            skips.append(metrics["skipped"])
        return state, metrics | {"skipped": any(skips)}
