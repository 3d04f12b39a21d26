"""The block of an agent run: one group of episodes, written by the collector and read by the learner.

    token, log_prob, version    [N]   every sequence, end to end. The version is -1 if the token was not sampled.
    length, member              [Q]   of each sequence: its tokens, and which episode it belongs to
    reward, turns, longest      [M]   of each episode that was scored; `longest` is its longest reply, in tokens

An episode is one sequence, unless its earlier turns were rewritten on the way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from headrace import codec
from headrace.codec import Array

GIVEN = -1
"""The version of a token that the model did not sample."""


@dataclass
class Tokens:
    """One sequence, as it grows."""

    token: list[int] = field(default_factory=list)
    log_prob: list[float] = field(default_factory=list)
    version: list[int] = field(default_factory=list)

    def add(self, tokens: Sequence[int], log_probs: Sequence[float] | None = None, version: int = GIVEN) -> None:
        self.token += tokens
        self.log_prob += [0.0] * len(tokens) if log_probs is None else log_probs
        self.version += [version] * len(tokens)

    def extend(self, other: "Tokens") -> None:
        self.token += other.token
        self.log_prob += other.log_prob
        self.version += other.version

    def cut(self, length: int) -> None:
        del self.token[length:], self.log_prob[length:], self.version[length:]


class Member(NamedTuple):
    """A scored episode. Each of its sequences ends with a sampled token."""

    sequences: Sequence[Tokens]
    reward: float
    turns: int
    longest: int


class Group(NamedTuple):
    token: Array
    log_prob: Array
    version: Array
    length: Array
    member: Array
    reward: Array
    turns: Array
    longest: Array

    @classmethod
    def of(cls, members: Sequence[Member]) -> "Group":
        sequences = [sequence for member in members for sequence in member.sequences]
        return cls(
            token=np.concatenate([sequence.token for sequence in sequences], dtype=np.int32),
            log_prob=np.concatenate([sequence.log_prob for sequence in sequences], dtype=np.float32),
            version=np.concatenate([sequence.version for sequence in sequences], dtype=np.int32),
            length=np.array([len(sequence.token) for sequence in sequences], np.int32),
            member=np.array([index for index, member in enumerate(members) for _ in member.sequences], np.int32),
            reward=np.array([member.reward for member in members], np.float64),
            turns=np.array([member.turns for member in members], np.int32),
            longest=np.array([member.longest for member in members], np.int32),
        )

    @classmethod
    def read(cls, block: bytes) -> "Group":
        return cls(**codec.loads(block))

    def block(self) -> bytes:
        return codec.dumps(self._asdict())

    @property
    def oldest_version(self) -> int:
        return int(self.version[self.version != GIVEN].min())

    @property
    def sampled(self) -> Array:
        """[M]: how many tokens each episode sampled."""
        return np.bincount(np.repeat(self.member, self.length), self.version != GIVEN, len(self.reward))
