import numpy as np
import pytest
from gymnasium import spaces as gym
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from headrace import InputError, configure, segment
from headrace.episodes import FirstEpisodes, Tally
from headrace.spaces import Spaces
from headrace.step import Endings, Step

SPACES = Spaces(gym.Box(-np.inf, np.inf, (2,)), gym.Discrete(2))
# For each step and slot: 0 goes on, 1 is cut short, 2 terminates, and where a test draws it, 3 diverges.
FATES = hnp.arrays(np.int8, hnp.array_shapes(min_dims=2, max_dims=2, max_side=6), elements=st.integers(0, 2))


def seen(time, slots):
    return {"obs": np.array([[time, slot] for slot in slots], np.float32).reshape(-1, 2)}


def steps(fates):
    """Each observation is (time, slot), and a final one has its time negated. They go through the wire."""
    slots = range(fates.shape[1])
    for time, fate in enumerate(fates, 1):
        ended = np.flatnonzero(fate)
        endings = (
            Endings(ended, fate[ended] == 2, seen(-time, ended), diverged=fate[ended] == 3) if ended.size else None
        )
        step = Step(seen(time, slots), np.full(len(slots), time, np.float32), endings)
        yield Step.from_proto(step.to_request().step, SPACES, len(slots))


@given(FATES, st.data())
def test_a_batch_holds_each_transition_however_its_block_is_split(fates, data):
    length, width = fates.shape
    recorder = segment.Recorder(seen(0, range(width)), first_slot=10)
    for time, step in enumerate(steps(fates)):
        recorder.add(np.full((width, 1), time, np.float32), np.zeros(width, np.float32), 5 + time, step)
    cuts = sorted({0, width} | data.draw(st.sets(st.integers(0, width))))
    portions = [(recorder.block(), start, stop) for start, stop in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    batch = segment.read_batch(data.draw(st.permutations(portions)))

    assert batch["slot"].tolist() == list(range(10, 10 + width))
    for slot, time in np.ndindex(width, length):
        row, fate = {key: array[slot, time] for key, array in batch.items() if key != "slot"}, fates[time, slot]
        assert row["obs"].tolist() == [time, slot]
        assert row["next_obs"].tolist() == [-(time + 1) if fate else time + 1, slot]
        assert (row["ended"], row["terminated"]) == (fate > 0, fate == 2)
        assert (row["sample"][0], row["reward"], row["version"]) == (time, time + 1, 5 + time)


@given(hnp.arrays(np.int8, hnp.array_shapes(min_dims=2, max_dims=2, max_side=6), elements=st.integers(0, 3)))
def test_a_step_that_diverged_is_in_no_batch_and_every_other_one_is(fates):
    length, width = fates.shape
    recorder = segment.Recorder(seen(0, range(width)), first_slot=0)
    for time, step in enumerate(steps(fates)):
        recorder.add(seen(time, range(width))["obs"], np.full(width, time, np.float32), time, step)
    assert recorder.usable == (fates < 3).any()
    if not recorder.usable:
        return
    batch = segment.read_batch([(recorder.block(), 0, width)])
    for place in np.ndindex(width, length):
        row = {key: array[place] for key, array in batch.items() if key != "slot"}
        time, slot = map(int, row["obs"])
        fate = fates[time, slot]
        assert fate < 3
        assert (slot, time) == place or fates[place[::-1]] == 3
        assert row["next_obs"].tolist() == [-(time + 1) if fate else time + 1, slot]
        assert row["sample"].tolist() == [time, slot]
        assert (row["reward"], row["log_prob"], row["version"], row["terminated"]) == (time + 1, time, time, fate == 2)
        if place[1] + 1 < length:  # a trace runs on only into the step that truly came next
            assert row["ended"] == (fate > 0 or 3 in fates[place[1] : place[1] + 2, place[0]])


@given(FATES)
def test_every_reward_is_in_exactly_one_episode(fates):
    tally = Tally(fates.shape[1])
    episodes = [episode for step in steps(fates) for episode in tally.add(step)]
    assert len(episodes) == np.count_nonzero(fates)
    assert sum(episode.steps for episode in episodes) + tally.steps.sum() == fates.size
    assert sum(e.total_reward for e in episodes) + tally.returns.sum() == fates.shape[1] * sum(range(len(fates) + 1))


def test_an_evaluation_keeps_each_slots_first_episode_and_cuts_an_endless_one():
    first = FirstEpisodes(3, max_steps=3)
    for step in steps(np.array([[2, 0, 0], [2, 1, 0], [2, 0, 0]])):
        assert not first.complete
        first.add(step)
    assert first.complete
    assert [(episode.steps, episode.total_reward) for episode in first.episodes()] == [(1, 1), (2, 3), (3, 6)]


def test_a_batch_too_large_to_store_is_refused():
    config = configure.build({"env.count": 0})
    with pytest.raises(InputError, match=r"lower algorithm\.batch_steps"):
        segment.require_fit(config, Spaces(gym.Box(0, 255, (480, 640, 3), np.uint8), gym.Discrete(2)))
