import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headrace.replay import Replay
from headrace.segment import Recorder
from headrace.step import Endings, Step

GAMMA = 0.5


def played(random, first, slots, length, ending_share):
    """A block, and each of its slots' steps as (observation, reward, ended, terminated, what followed)."""
    names = first + np.arange(slots * (length + 1), dtype=np.float32).reshape(length + 1, slots, 1)
    recorder, steps = Recorder({"obs": names[0]}, 0), []
    for time in range(length):
        ended, terminated = random.random(slots) < ending_share, random.random(slots) < 0.5
        reward, which = random.integers(9, size=slots).astype(np.float32), np.flatnonzero(ended)
        endings = Endings(which, terminated[which], {"obs": -names[time][which]}) if len(which) else None
        recorder.add(names[time] + 0.5, np.zeros(slots, np.float32), 0, Step({"obs": names[time + 1]}, reward, endings))
        following = np.where(ended, -names[time, :, 0], names[time + 1, :, 0])
        steps.append(zip(names[time, :, 0], reward, ended, terminated & ended, following, strict=True))
    return recorder.block(), [list(slot) for slot in zip(*steps, strict=True)]


def transition(steps, n_step):
    total, discount = 0, 1
    for _, reward, ended, terminated, following in steps[:n_step]:
        total, discount = total + discount * reward, discount * GAMMA * (not terminated)
        outcome = total, discount, following
        if ended:
            break
    return outcome


@given(
    st.integers(3, 9),
    st.integers(1, 5),
    st.integers(1, 4),
    st.lists(st.sampled_from([0, 0.3, 1]), min_size=1, max_size=9),
    st.integers(0, 99),
)
def test_samples_are_exactly_the_latest_items_transitions(capacity, length, n_step, ending_shares, seed):
    random, replay, items = np.random.default_rng(seed), Replay(capacity, n_step, GAMMA), []
    for index, share in enumerate(ending_shares):
        block, slots = played(random, 1 + 100 * index, random.integers(1, 4), length, share)
        cut = random.integers(len(slots))
        for portion in [(0, cut)] * bool(cut) + [(cut, None)]:
            replay.add(block, *portion)
        items += slots

        expected = {steps[t][0]: transition(steps[t:], n_step) for steps in items[-capacity:] for t in range(length)}
        batch = replay.sample(1500, random)
        found = zip(batch["obs"][:, 0], batch["reward"], batch["discount"], batch["next_obs"][:, 0], strict=True)
        assert set(found) == {(name, *outcome) for name, outcome in expected.items()}
        assert (batch["sample"] == batch["obs"] + 0.5).all()
        assert replay.steps == len(expected)
