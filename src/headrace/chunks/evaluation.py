"""Playing a real-time policy in this process, in the same loop as ever, on a virtual clock."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from headrace import envs
from headrace.chunks import recording
from headrace.chunks.policy import ChunkPolicy, greeted, rules
from headrace.realtime import Clock, Robot
from headrace.realtime.executor import Executor, completed
from headrace.realtime.robot import Operator, spaces_of
from headrace.realtime.session import greeting
from headrace.realtime_config import RealtimeConfig
from headrace.v1 import robot_pb2 as pb
from headrace.v1.play_pb2 import Episode


def record(
    robot: Robot,
    terms: pb.AttendResponse,
    decide: Callable[[pb.DecideRequest], pb.DecideResponse | None],
    seed: int,
    clock: Clock = Clock(virtual=True),  # noqa: B008 (it is frozen)
    operator: Operator = lambda: None,
) -> pb.Recording:
    """One episode."""
    whole = pb.Recording()

    def ask(request: pb.DecideRequest) -> Future[pb.DecideResponse | None]:
        answer: Future[pb.DecideResponse | None] = Future()
        answer.set_result(decide(request))
        return answer

    Executor(
        robot, spaces_of(robot), terms, clock, ask, lambda *piece: whole.MergeFrom(completed(*piece)), operator
    ).play(seed)
    return whole


def play_checkpoint(
    config: RealtimeConfig, checkpoint: Path, robot: Robot, seeds: Iterable[int], base: bool
) -> list[Episode]:
    policy, weights = ChunkPolicy.load(config, checkpoint)
    return play(policy, None if base else weights, robot, seeds)


def play(policy: ChunkPolicy, weights: Any, robot: Robot, seeds: Iterable[int]) -> list[Episode]:
    """With no exploration, no late chunks and no human. Without weights, this is the base alone."""
    policy.shapes.require_robot(greeted(policy.config, greeting(robot, spaces_of(robot))))
    terms, played = rules(policy.config, stores=True), []
    for seed in seeds:
        message = envs.blamed(lambda: record(robot, terms, lambda r: policy.decide(weights, 0, r, False), seed))  # noqa: B023
        played.append(recording.scored(recording.read(message, policy.terms, policy.shapes), policy.residual.free))
    return played
