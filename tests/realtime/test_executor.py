"""The timeline's invariants, on the robot's side."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from toy_realtime import Slider, answer, rules

from headrace import InputError, codec
from headrace.chunks import recording
from headrace.chunks.evaluation import record
from headrace.chunks.shapes import Shapes
from headrace.realtime import Absolute, Clock, Limits, Mark, Residual, clock
from headrace.realtime.executor import Executor
from headrace.realtime.limits import Limiter
from headrace.realtime.robot import spaces_of
from headrace.v1.robot_pb2 import SOURCE_HOLD, SOURCE_HUMAN, SOURCE_POLICY, SOURCE_TAIL, Recording

LETTERS = {SOURCE_POLICY: "p", SOURCE_TAIL: "t", SOURCE_HOLD: "h", SOURCE_HUMAN: "H"}


def played(decide=answer, robot=None, terms=None, **options):
    robot, terms = robot or Slider(), terms or rules()
    episode = recording.read(record(robot, terms, decide, 0, **options), terms.terms, Shapes.of(spaces_of(robot)))
    issued = episode.sources > 0
    np.testing.assert_allclose(episode.issued[issued], robot.issued, rtol=1e-6)  # the record is what the robot got
    assert robot.stops == 1
    return episode


def sources(episode):
    return " ".join("".join(LETTERS[source] for source in row if source) for row in episode.sources).strip()


def without(*decisions):
    return lambda request: None if request.decision in decisions else answer(request)


@given(st.integers(1, 5), st.integers(1, 25))
def test_each_frame_has_one_action_and_each_window_is_the_last_chunks_execution_slots(n, frames):
    committed = []

    def decide(request):
        committed.append(codec.read(request.committed))
        assert codec.read(request.observation["frame"]) == min(frames, n * request.decision)
        return answer(request)

    episode = played(decide, Slider(frames), rules(n, max_windows=99))
    assert sources(episode).replace(" ", "") == ("h" * n + "p" * frames)[:frames]
    assert episode.issued[0].tolist() == [[0.5, -0.5]] * n
    for k in range(1, len(episode.issued)):  # the unexecuted slots too, which are padded with the plan
        assert episode.issued[k].tolist() == committed[k].tolist() == [[k - 1, n + j] for j in range(n)]
    assert np.concatenate([later["frame"] for later in episode.later[:-1]]).tolist() == [
        f for f in range(frames) if f % n
    ]


def test_any_latency_up_to_a_window_changes_nothing_and_one_more_frame_misses():
    prompt, *others, late = (played(clock=Clock(virtual=True, latency=frames)) for frames in range(5))
    for episode in others:
        np.testing.assert_array_equal(episode.issued, prompt.issued)
    assert not any(window.missed for window in prompt.message.windows)
    assert sources(late) == "hhh hhh hhh"
    assert [window.missed for window in late.message.windows[1:3]] == [True, True]


def test_a_missing_chunk_is_filled_from_the_tail_then_by_holding_and_then_the_episode_is_cut_short():
    episode = played(without(*range(2, 99)))
    assert sources(episode) == "hhh ppp ppp ttt ttt hhh hhh"
    assert episode.issued[2:5].reshape(-1, 2).tolist() == [[1, slot] for slot in range(3, 12)]
    assert (episode.issued[5:] == [1, 11]).all()
    assert not episode.terminated
    assert sources(played(without(2, 3, 4, 5))) == "hhh ppp ppp ttt ttt hhh hhh ppp ppp ppp"


def test_nan_in_the_discarded_slots_changes_nothing_and_is_never_issued():
    def spoiled(request):
        actions = codec.read(answer(request).actions).copy()
        actions[7:], actions[:3] = np.nan, np.nan
        return answer(request, actions)

    np.testing.assert_array_equal(played(spoiled).issued, played().issued)
    assert sources(played(lambda request: None if request.decision == 2 else spoiled(request)))[8:19] == "ppp thh ppp"


@pytest.mark.parametrize(
    "fault", ["repeated", "early", "episode", "short", "wide", "flat", "nan", "inf", "torn", "empty"]
)
def test_a_bad_chunk_never_reaches_the_actuator(fault):
    def decide(request):
        if request.decision != 4:
            return answer(request)
        actions = np.full({"short": (5, 2), "wide": (12, 3), "flat": 12}.get(fault, (12, 2)), 77.0)
        actions[4] = {"nan": np.nan, "inf": np.inf}.get(fault, 77)
        chunk = answer(request, actions)
        chunk.decision += {"repeated": -1, "early": 1}.get(fault, 0)
        chunk.episode += "x" * (fault == "episode")
        chunk.actions.data = chunk.actions.data[fault == "torn" :]
        if fault == "empty":
            chunk.ClearField("actions")
        return chunk

    episode = played(decide)
    np.testing.assert_array_equal(episode.issued, played(without(4)).issued)
    assert recording.scored(episode, [0]).missed_deadlines == 1


@given(
    st.sampled_from(["position", "velocity", "delta"]),
    st.floats(-3, 3),
    st.lists(st.none() | hnp.arrays(float, 1, elements=st.floats(-1e30, 1e30)), max_size=30),
)
def test_limits_hold_whatever_arrives(mode, start, actions):
    limiter, position = Limiter(Limits(mode, [-1], [2], 5), rate_hz=10), start
    limiter.start([start])
    foreseen = limiter.preview(actions)
    for action, expected in zip(actions, foreseen, strict=True):
        (issued,) = limiter.issue(action)
        moved = {"position": issued - position, "velocity": issued / 10, "delta": issued}[mode]
        assert issued == expected
        assert abs(moved) <= (0 if action is None else 0.5) + 1e-9
        assert min(-1, position) - 1e-9 <= position + moved <= max(2, position) + 1e-9
        position += moved


def test_limits_apply_to_a_human_too_and_a_velocity_holds_at_zero():
    robot = Slider(mode="velocity", max_speed=2)
    episode = played(
        robot=robot, terms=rules(mode="VELOCITY"), operator=lambda: Absolute([9, -1]) if robot.issued else None
    )
    np.testing.assert_allclose(episode.issued[0], [[0, 0], [2, -1], [2, -1]])


def test_absolute_and_residual_interventions_that_issue_the_same_give_the_same_episode():
    def helped(command):
        robot = Slider()
        return played(robot=robot, operator=lambda: command(len(robot.issued)) if 7 <= len(robot.issued) < 10 else None)

    planned = played().issued.reshape(-1, 2)
    absolute, residual = helped(lambda f: Absolute(planned[f] + [0.25, 1])), helped(lambda f: Residual([0.25, 1]))
    assert list(absolute.message.windows) == list(residual.message.windows)
    # Once the human lets go, the rest of the window and the chunk in flight give way to a hold.
    assert sources(absolute) == "hhh ppp pHH Hhh hhh ppp ppp ppp ppp ppp"
    assert (absolute.issued[3:5] == absolute.issued[3, 0]).all()


def test_a_residual_on_a_hold_does_not_run_away():
    episode = played(without(*range(99)), operator=lambda: Residual([1, 0]))
    assert (episode.issued[:-1] == [1.5, -0.5]).all()


def test_a_residual_does_not_keep_a_lost_velocity_going():
    robot = Slider(mode="velocity")
    episode = played(without(*range(2, 99)), robot, rules(mode="VELOCITY"), operator=lambda: Residual([0, 0]))
    assert episode.issued[4].all()
    assert not episode.issued[5:].any()


def test_a_residual_after_an_absolute_intervention_starts_from_where_that_left_off():
    robot, commands = Slider(), {6: Absolute([40, 40]), 7: Residual([1, 0]), 8: Residual([1, 0])}
    assert played(robot=robot, operator=lambda: commands.get(len(robot.issued))).issued[2, :, 0].tolist() == [
        40,
        41,
        41,
    ]


def test_frames_that_catch_up_after_a_stall_keep_to_the_speed_limit(monkeypatch):
    class Stalling(Slider):
        def act(self, action):
            times.append(now[0])
            now[0] += 0.4 if len(self.issued) == 5 else 0.0001
            return super().act(action)

    now, times = [100.0], []
    wall = SimpleNamespace(monotonic=lambda: now[0], sleep=lambda seconds: now.__setitem__(0, now[0] + seconds))
    monkeypatch.setattr(clock, "time", wall)
    episode = played(robot=(robot := Stalling(max_speed=0.5)), clock=Clock())
    assert (np.abs(np.diff(robot.issued, axis=0)).max(1) <= 0.5 * np.diff(times) + 1e-9).all()
    assert times[-1] - times[0] == pytest.approx(29 / 30)  # the grid has not shifted
    assert episode.message.late_frames >= 10


def test_the_final_observation_precedes_the_stop_and_a_failing_stop_loses_no_mark():
    class Parking(Slider):
        def stop(self):
            self.issued, broken = [], self.frames
            if broken:
                raise OSError

    assert codec.read(record(Parking(), rules(), answer, 0).windows[-1].observation["frame"]) == 30
    robot, whole = Parking(frames=99), Recording()
    ask = partial(ThreadPoolExecutor(1).submit, answer)
    executor = Executor(
        robot, spaces_of(robot), rules(), Clock(virtual=True), ask, lambda piece, _: whole.MergeFrom(piece)
    )
    executor.operator = lambda: Mark.DISCARD if len(robot.issued) == 4 else None
    with pytest.raises(OSError):
        executor.play(0)
    assert (whole.mark, [len(window.sources) for window in whole.windows]) == (Mark.DISCARD.value, [3, 1])


@pytest.mark.parametrize(("mark", "bonus"), [(Mark.SUCCESS, 1), (Mark.FAILURE, 0), (Mark.DISCARD, 0)])
@pytest.mark.parametrize("frames", [4, 6])
def test_an_operators_mark_ends_the_episode(mark, bonus, frames):
    robot = Slider()
    episode = played(robot=robot, operator=lambda: mark if len(robot.issued) == frames else None)
    assert episode.rewards[episode.sources > 0].tolist() == [*range(1, frames), frames + bonus]
    assert (episode.terminated, episode.discarded) == (mark != Mark.DISCARD, mark == Mark.DISCARD)
    assert episode.success == {Mark.SUCCESS: True, Mark.FAILURE: False}.get(mark)
    assert episode.issued[2].tolist() == [[1, 3], [1, 4], [1, 5]]  # the plan, whichever frame the mark came at


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (lambda: Absolute([np.nan, 0]), "must be 2 finite numbers"),
        (lambda: Residual(1), "must be 2"),
        (lambda: 5, "not 5"),
    ],
)
def test_a_bad_command_stops_the_robot(operator, message):
    with pytest.raises(InputError, match=message):
        record(robot := Slider(), rules(), answer, 0, operator=operator)
    assert (robot.issued, robot.stops) == ([], 1)


@pytest.mark.parametrize(
    "limits",
    [
        Limits("torque", [0], [1], 1),
        Limits("delta", [1], [0], 1),
        Limits("delta", 0, 1, 1),
        Limits("delta", [0], [np.inf], 1),
    ],
)
def test_limits_must_be_declared_in_full(limits):
    with pytest.raises(InputError, match=r"action mode must be|limits need"):
        Limiter(limits, 30)
