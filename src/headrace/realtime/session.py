"""A robot's time with a gateway: episode after episode, until the run ends."""

import hashlib
import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc

from headrace import envs, rpc
from headrace.errors import HeadraceError
from headrace.realtime.clock import Clock
from headrace.realtime.courier import Courier
from headrace.realtime.executor import Executor
from headrace.realtime.limits import mode_code
from headrace.realtime.link import Link
from headrace.realtime.robot import Judge, Operator, Robot, spaces_of
from headrace.realtime.spool import Spool
from headrace.spaces import Spaces
from headrace.v1 import robot_pb2 as pb

_MAX_STARVED_IN_A_ROW = 2


@dataclass
class Played:
    """What a robot did."""

    episodes: int = 0
    frames: int = 0
    deadlines: int = 0
    missed_deadlines: int = 0
    late_frames: int = 0
    spooled: int = 0
    """Episodes that are not stored yet. The next `play` with the same spool sends them."""


def greeting(robot: Robot, spaces: Spaces) -> pb.AttendRequest:
    return pb.AttendRequest(spaces=spaces.to_proto(), rate_hz=robot.rate_hz, mode=mode_code(robot.limits.mode))


def play(
    robot: Robot,
    address: str,
    *,
    episodes: int | None = None,
    operator: Operator = lambda: None,
    judge: Judge = lambda: None,
    spool: str | Path | None = None,
    token: str | None = None,
    patience: float | None = 60.0,
    clock: Clock = Clock(),  # noqa: B008 (it is frozen)
    seed: int | None = None,
    leaving: threading.Event | None = None,
) -> Played:
    """Runs the robot with the policy at `address`, until the run ends.

    Args:
        address: A gateway, or `headrace deploy`, as `HOST:PORT` or `unix:PATH`.
        episodes: Leave after this many.
        operator: Gives a human's intervention or mark, if any, at each frame.
        judge: Gives a mark, if any, after an episode that had none.
        spool: The folder in which episodes wait to be stored. By default, under `~/.local/state/headrace`.
        token: The gateway's token. `HEADRACE_TOKEN` by default.
        patience: Seconds to wait, with the robot stopped, for a gateway that is not there, or to store what is left.
        clock: For a simulation, which need not keep the wall's time.
        seed: Gives each episode's `reset` its seed. Random by default.
        leaving: Set this, from any thread, to cut the episode short and leave.

    Raises:
        headrace.rpc.StatusError: The gateway refused the robot, stayed away, or gave no chunks.
    """
    spaces, played = spaces_of(robot), Played()
    hello, leave = greeting(robot, spaces), (leaving or threading.Event()).is_set
    seed = secrets.randbits(32) if seed is None else seed
    with ExitStack() as stack:
        stack.enter_context(_signals_as_exceptions())
        link = stack.enter_context(closing(Link(address, rpc.credentials(token), hello, clock.virtual, patience)))
        if not (rules := link.rules()):
            return played
        executor = Executor(robot, spaces, rules, clock, link.ask, lambda *_: None, operator, judge)
        executor.leaving, courier, starved = lambda: link.ended or leave(), None, 0
        if rules.stores:
            folder = Path(spool) if spool else _default_spool(hello, rules.terms)
            courier = stack.enter_context(closing(Courier(link, Spool(folder, not clock.virtual), clock.virtual)))
            executor.witness = courier.witness
        while played.episodes != episodes and not leave() and (now := link.rules()):
            if (now.terms, now.stores) != (rules.terms, rules.stores):
                raise rpc.StatusError(grpc.StatusCode.FAILED_PRECONDITION, f"{address} now serves another run")
            executor.rules = now
            try:
                episode = executor.play(envs.seeds(seed, played.episodes, 1)[0])
            finally:
                if courier:
                    courier.end_episode()
            played.episodes += 1
            played.frames += episode.frames
            played.deadlines += episode.deadlines
            played.missed_deadlines += episode.missed
            played.late_frames += episode.ending.late_frames
            if (starved := starved + 1 if episode.starved else 0) == _MAX_STARVED_IN_A_ROW and not link.ended:
                cause = link.trouble or "they were all late"
                raise rpc.StatusError(grpc.StatusCode.UNAVAILABLE, f"two episodes ended for want of chunks: {cause}")
            if starved:
                link.doubt()
            while courier and clock.virtual and courier.flush(1, leave) and not leave() and link.rules():
                if courier.refusal:
                    raise HeadraceError(courier.refusal)
        played.spooled = courier.flush(patience, leave) if courier else 0
    return played


@contextmanager
def _signals_as_exceptions() -> Iterator[None]:
    """Or SIGTERM, or a terminal that closes, would end the process with the robot still moving."""
    mine = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if mine and signal.getsignal(n) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _default_spool(hello: pb.AttendRequest, terms: pb.Terms) -> Path:
    """One for each kind of episode, so that a later run finds just those that it can use."""
    kind = hashlib.sha256(b"".join(message.SerializeToString(deterministic=True) for message in (hello, terms)))
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state / "headrace" / "spool" / kind.hexdigest()[:16]
