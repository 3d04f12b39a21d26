import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.algorithms import packing


@given(st.data(), st.integers(32, 700), st.sampled_from([8, 128]), st.integers(1, 4), st.booleans())
def test_each_sequence_is_in_one_row_that_holds_it(data, longest, multiple, devices, short_rows):
    lengths, sizes = data.draw(st.lists(st.integers(1, longest), max_size=60)), packing.buckets(longest, multiple)
    rounds = packing.pack(lengths, sizes, devices, short_rows)
    assert sorted(sequence for round in rounds for row in round.rows for sequence in row) == list(range(len(lengths)))
    for round in rounds:
        assert round.length in sizes
        assert round.length % multiple == 0
        assert 0 < len(round.rows) <= devices
        assert all(sum(lengths[sequence] for sequence in row) <= round.length for row in round.rows)


@pytest.mark.parametrize("short_rows", [False, True])
@pytest.mark.parametrize(("count", "longest"), [(32, 256), (64, 1024), (512, 4096)])
def test_lengths_that_vary_tenfold_are_padded_little(count, longest, short_rows):
    random, tokens, slots = np.random.default_rng(0), 0, 0
    for _ in range(10):
        lengths = random.integers(longest // 11, longest * 10 // 11, count).tolist()
        tokens += sum(lengths)
        slots += sum(round.length for round in packing.pack(lengths, packing.buckets(2 * longest, 8), 1, short_rows))
    assert tokens / slots >= 0.95
