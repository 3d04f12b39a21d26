"""A base and its residual, as what answers a robot. Collectors, evaluation and deployment share it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from headrace import checkpoints, codec, trees
from headrace.chunks import identity
from headrace.chunks.base import BasePolicy, Proposal
from headrace.chunks.residual import Residual
from headrace.chunks.shapes import Shapes
from headrace.codec import Array, Arrays
from headrace.errors import InputError
from headrace.realtime_config import RealtimeConfig
from headrace.spaces import Spaces, finite, read_array
from headrace.v1 import robot_pb2 as pb


def greeted(config: RealtimeConfig, greeting: pb.AttendRequest) -> Shapes:
    """The robot's shapes, with no token, unless its rate or its action mode is not the run's."""
    ours = identity.terms(config)
    identity.require_terms(
        ours, pb.Terms(rate_hz=greeting.rate_hz, mode=greeting.mode, window=ours.window, base=ours.base)
    )
    return Shapes.of(Spaces.from_proto(greeting.spaces))


def rules(config: RealtimeConfig, stores: bool) -> pb.AttendResponse:
    timing = config.timing
    windows = {
        "max_windows": timing.windows(timing.episode_seconds),
        "hold_windows": timing.windows(timing.hold_seconds),
    }
    return pb.AttendResponse(terms=identity.terms(config), stores=stores, **windows)


class ChunkPolicy:
    """Making one compiles it, and calls the base once."""

    def __init__(self, config: RealtimeConfig, shapes: Shapes, base: BasePolicy) -> None:
        self.config, self.shapes, self.terms, self._base = config, shapes, identity.terms(config), base
        self.residual = residual = Residual(config, shapes)
        self._like = residual.shapes()

        def correct(weights: list[jax.Array], situation: Mapping[str, jax.Array], noise: jax.Array) -> jax.Array:
            tree = jax.tree.unflatten(jax.tree.structure(self._like), weights)
            rows = {key: array[None] for key, array in situation.items()}
            return residual(tree, rows, noise)[0, -residual.n :]

        self._quiet = np.zeros((residual.n, len(residual.free)), np.float32)
        self._correct = jax.jit(correct).lower(jax.tree.leaves(self._like), residual.blank, self._quiet).compile()
        self.propose(shapes.blank(), residual.blank["committed"])

    @classmethod
    def load(cls, config: RealtimeConfig, checkpoint: Path) -> tuple["ChunkPolicy", Any]:
        """The policy as it runs when deployed, and its weights."""
        spaces = checkpoints.load_notes(checkpoint).spaces
        assert spaces
        config = config.model_copy(update={"timing": config.timing.model_copy(update={"synchronous": False})})
        policy = cls(config, Shapes(spaces), BasePolicy(config))
        return policy, policy.on_device(checkpoints.load_weights(checkpoint))

    def on_device(self, weights: Arrays) -> Any:
        return jax.device_put(jax.tree.leaves(trees.refill(self._like, weights)))

    def propose(self, observation: Arrays, committed: Array | None) -> Proposal:
        proposal = self._base(observation, committed, self.shapes.width)
        if proposal.token.size != self.shapes.token_size:
            raise InputError(
                f"the base's token has {proposal.token.size} numbers, not {self.shapes.token_size} as before"
            )
        return proposal

    def correct(
        self, weights: Any, observation: Arrays, proposal: Proposal, committed: Array, noise: Array | None = None
    ) -> Array:
        """[n, m], in bounds. Without weights it is 0, which leaves the base alone."""
        if weights is None:
            return self._quiet
        situation = self.residual.situation(observation, proposal.token, proposal.chunk, committed)
        return np.asarray(self._correct(weights, situation, self._quiet if noise is None else noise))

    def decide(self, weights: Any, version: int, request: pb.DecideRequest, explore: bool) -> pb.DecideResponse:
        identity.require_terms(self.terms, request.terms)
        observation = self.shapes.read_observation(request.observation)
        committed = finite(
            read_array(request.committed, "committed", (self.residual.n, self.shapes.width)), "committed"
        )
        proposal = self.propose(observation, committed)
        noise = self.residual.exploration(request.seed, request.decision) if explore else None
        correction = self.correct(weights, observation, proposal, committed, noise)
        response = pb.DecideResponse(episode=request.episode, decision=request.decision)
        codec.write(response.actions, self.residual.apply(proposal.chunk, correction))
        self.write(response.proposal, proposal, version)
        return response

    def write(self, message: pb.Proposal, proposal: Proposal, version: int) -> None:
        message.version = version
        codec.write(message.reference, proposal.chunk[: 2 * self.residual.n])
        if proposal.token.size:
            codec.write(message.token, proposal.token)
