"""The chunk executor: one episode, frame by frame. Training, evaluation and deployment all run this loop."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from headrace import codec
from headrace.codec import Array, Arrays
from headrace.envs.gymnasium_slots import stack
from headrace.errors import InputError
from headrace.realtime.clock import Clock, Pending, Ticking
from headrace.realtime.limits import Limiter
from headrace.realtime.robot import MAX_REWARD, Absolute, Feedback, Judge, Mark, Operator, Residual, Robot
from headrace.realtime.schedule import Schedule
from headrace.spaces import Spaces, conform
from headrace.v1 import robot_pb2 as pb


@dataclass
class Executor:
    robot: Robot
    spaces: Spaces
    rules: pb.AttendResponse
    clock: Clock
    ask: Callable[[pb.DecideRequest], Pending]
    """Must not wait. The result is a `DecideResponse`, or None if the call failed."""
    witness: Callable[[pb.Recording, Pending | None], None]
    """Takes each piece of the recording, with its window's chunk. It must not wait either."""
    operator: Operator = lambda: None
    judge: Judge = lambda: None
    leaving: Callable[[], bool] = lambda: False
    """Cuts the episode short, at the end of a window."""

    def play(self, seed: int) -> "Episode":
        """Plays one episode. Whatever goes wrong, the robot is stopped, and what it did so far is witnessed."""
        episode = Episode(self, seed)
        try:
            episode.run()
            final = episode.last_look()
        finally:
            try:
                self.robot.stop()
            finally:
                episode.hand_over()
                if episode.frames:  # now, so that no later failure can lose a mark
                    self.witness(episode.ending, None)
        if episode.frames:
            episode.close(final)
        return episode


class Episode:
    def __init__(self, executor: Executor, seed: int) -> None:
        self._executor, self._seed, terms = executor, seed, executor.rules.terms
        self._n, self._limiter = terms.window, Limiter(executor.robot.limits, terms.rate_hz)
        self.ending = pb.Recording(episode=uuid.uuid4().hex, terms=terms)
        """The recording, but for its windows."""
        self._schedule = Schedule(self.ending.episode, self._n, self._limiter.space.shape[0])
        self._plan, self._decision = self._schedule.hold(), 0
        self._window: pb.Window | None = None
        self._steering: type | None = None
        self._let_go = False
        self.frames = self.deadlines = self.missed = 0
        self.starved = False
        """Whether it was given up because no chunks came."""

    def run(self) -> None:
        executor, n = self._executor, self._n
        self._limiter.start(executor.robot.reset(self._seed))
        self._ticking = Ticking(executor.clock, executor.rules.terms.rate_hz, self._seed)
        while not self.starved:
            if not all(map(self._frame, range(n))):
                return
            if executor.clock.synchronous:
                assert self._window
                self._window.MergeFrom(self._decide(self._observe(), self._issued))
            if self._decision + 1 == executor.rules.max_windows or executor.leaving():
                return
            self.hand_over()
            self._next_window()
            self.deadlines, self.missed = self.deadlines + 1, self.missed + self._plan.missed
            self.starved = self._schedule.held > executor.rules.hold_windows

    def hand_over(self) -> None:
        """Passes on the window that has been played, or as much of it as was."""
        window, self._window = self._window, None
        if window and window.sources:
            for key, first in self._seen[0].items():
                if first.dtype != np.uint8:
                    codec.write(
                        window.later[key], np.array([seen[key] for seen in self._seen])[1 : len(window.sources)]
                    )
            codec.write(window.issued, self._issued)
            self._executor.witness(self._piece(window), self._pending)

    def last_look(self) -> Arrays:
        """The final observation, once the last action has had its frame, and before `stop` moves anything."""
        self._ticking.wait(self.frames)
        self.ending.late_frames = self._ticking.late_frames
        return self._observe()

    def close(self, observation: Arrays) -> None:
        """Adds a window with no frames: the final observation, and what was planned next."""
        executor, ending = self._executor, self.ending
        if self.frames > self._decision * self._n:  # or the episode ended just as this window was to begin
            self._next_window()
        planned = self._limiter.preview(self._plan.actions)
        window = self._decide(observation, planned)
        window.missed = self.starved
        codec.write(window.issued, planned)
        executor.witness(self._piece(window), self._pending)
        if not ending.mark and (mark := executor.judge()):
            executor.witness(pb.Recording(mark=mark.value), None)

    def _frame(self, slot: int) -> bool:
        """Returns whether the episode goes on."""
        executor, limiter, ending, plan = self._executor, self._limiter, self.ending, self._plan
        self._ticking.wait(self.frames)
        if isinstance(command := executor.operator(), Mark):
            ending.mark = command.value
            return False
        observation = self._observe()
        if not slot:
            self._issued, self._seen = limiter.preview(plan.actions), list[Arrays]()
            self._window = self._decide(observation, self._issued)
            self._window.missed = plan.missed
        self._seen.append(observation)
        action, source = self._choose(plan.actions[slot], plan.source, command)
        issued = self._issued[slot] = limiter.issue(action, self._ticking.issuing(self.frames))
        assert self._window
        self._window.sources.append(source)  # first, for it may have moved the robot even if `act` then fails
        self._window.rewards.append(0)
        self.frames += 1
        if (
            not isinstance(feedback := executor.robot.act(issued) or Feedback(), tuple)
            or not abs(feedback[0]) <= MAX_REWARD
        ):
            raise InputError(
                f"act must return None, or a Feedback with a reward within +-{MAX_REWARD:g}: not {feedback!r:.80}"
            )
        self._window.rewards[-1], done, success = Feedback(*feedback)
        ending.terminated = bool(done)
        if success is not None:
            ending.success = bool(success)
        return not done

    def _choose(
        self, planned: Array | None, source: pb.Source.ValueType, command: Absolute | Residual | None
    ) -> tuple[Array | None, pb.Source.ValueType]:
        before, self._steering = self._steering, type(command) if command is not None else None
        # Whatever was planned before an absolute intervention is for another pose, even if a residual one follows.
        if before and before is not self._steering and self._steering is not Absolute:
            self._let_go = True
        if self._let_go:
            planned = None
        if planned is not None:
            self._beneath = planned
        elif before is not Residual or self._executor.robot.limits.mode != "position":
            self._beneath = self._limiter.hold()  # a held position has the correction in it already
        match command:
            case None:
                return planned, pb.SOURCE_HOLD if planned is None else source
            case Absolute(action):
                return self._limiter.checked(action, "an absolute intervention"), pb.SOURCE_HUMAN
            case Residual(change):
                return self._beneath + self._limiter.checked(change, "a residual intervention"), pb.SOURCE_HUMAN
        raise InputError(f"an operator must give Absolute, Residual, a Mark or None, not {command!r:.80}")

    def _next_window(self) -> None:
        """Waits for its first frame, and plans it with whatever has come by then."""
        self._ticking.wait((self._decision + 1) * self._n)
        in_time = self._ticking.in_time(self._pending, self._n)
        self._plan = self._schedule.follow(self._decision, self._pending.result() if in_time else None)
        if self._let_go:
            self._plan = self._schedule.hold()._replace(missed=self._plan.missed)
        self._decision, self._let_go = self._decision + 1, False

    def _observe(self) -> Arrays:
        leaves = self._executor.spaces.observation
        rows = conform(leaves, stack(leaves, [self._executor.robot.observe()]))
        return {key.removeprefix("obs/"): row[0] for key, row in rows.items()}

    def _decide(self, observation: Arrays, committed: Array) -> pb.Window:
        """Asks for this decision's chunk, and returns its window, which has only the observation so far."""
        ending = self.ending
        request = pb.DecideRequest(terms=ending.terms, episode=ending.episode, decision=self._decision, seed=self._seed)
        codec.write_all(request.observation, observation)
        codec.write(request.committed, committed)
        self._pending = self._executor.ask(request)
        return pb.Window(observation=request.observation)

    def _piece(self, window: pb.Window) -> pb.Recording:
        return pb.Recording(episode=self.ending.episode, terms=self.ending.terms, windows=[window])


def completed(piece: pb.Recording, pending: Pending | None) -> pb.Recording:
    """The piece, with what the base proposed for its window. This waits for the chunk, late or not."""
    if pending and (chunk := pending.result()) and chunk.episode == piece.episode and chunk.HasField("proposal"):
        piece.windows[0].proposal.CopyFrom(chunk.proposal)
    return piece
