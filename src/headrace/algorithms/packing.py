"""Packing sequences into rows of a few fixed lengths."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

_GOOD_PADDING = 0.03
_EIGHTHS = 1, 2, 4, 6, 8
_MAX_CANDIDATES = 2048  # for one row, so that the time stays linear where no exact fit exists


class Round(NamedTuple):
    """What the devices take at one time."""

    length: int
    rows: list[list[int]]  # for each device at most, the sequences that it holds


def buckets(longest: int, multiple: int) -> list[int]:
    """The lengths to compile, in increasing order. The short ones are for what is left over."""
    return sorted({math.ceil(longest * eighths / 8 / multiple) * multiple for eighths in _EIGHTHS})


def pack(lengths: Sequence[int], sizes: Sequence[int], devices: int = 1, short_rows: bool = False) -> list[Round]:
    """Puts each sequence in one row. `sizes` are the buckets.

    Attention costs the square of a row's length, so with `short_rows` the rows are as short as packs well.
    Without it they are as long as possible, which keeps an accelerator busy.
    """
    if not lengths:
        return []
    tried = []
    for size in [size for size in sizes if size >= max(lengths)] if short_rows else sizes[-1:]:
        rounds = _rounds(lengths, list(range(len(lengths))), [s for s in sizes if s <= size], devices)
        if sum(lengths) >= (1 - _GOOD_PADDING) * slots(rounds, devices):
            return rounds
        tried.append(rounds)
    return min(tried, key=lambda rounds: slots(rounds, devices))


def slots(rounds: Sequence[Round], devices: int) -> int:
    """Tokens and padding."""
    return devices * sum(round.length for round in rounds)


def _rounds(lengths: Sequence[int], chosen: list[int], sizes: list[int], devices: int) -> list[Round]:
    """Rows of the longest size. What is in the last round goes into shorter ones, if that pads less."""
    rows = _fill(lengths, chosen, sizes[-1])
    rounds = [Round(sizes[-1], rows[start : start + devices]) for start in range(0, len(rows), devices)]
    rest = [sequence for row in rounds[-1].rows for sequence in row]
    if len(sizes) > 1 and max(lengths[sequence] for sequence in rest) <= sizes[-2]:
        repacked = _rounds(lengths, rest, sizes[:-1], devices)
        if slots(repacked, 1) < sizes[-1]:
            rounds[-1:] = repacked
    return rounds


def _fill(lengths: Sequence[int], chosen: list[int], size: int) -> list[list[int]]:
    """Each row takes the longest sequence left, and then whichever others fill it best. Fullest rows first."""
    left = sorted(chosen, key=lengths.__getitem__)
    rows = []
    while left:
        row = [left.pop()]
        room = size - lengths[row[0]]
        # Bit n of sums[k] says whether some of the k longest that fit add up to n.
        fitting, sums = bisect.bisect_right(left, room, key=lengths.__getitem__), [1]
        while len(sums) <= min(fitting, _MAX_CANDIDATES) and not sums[-1] >> room:
            sums.append((sums[-1] | sums[-1] << lengths[left[fitting - len(sums)]]) & ((2 << room) - 1))
        total = sums[-1].bit_length() - 1
        taken = []
        for count in reversed(range(1, len(sums))):
            if not sums[count - 1] >> total & 1:
                taken.append(fitting - count)
                total -= lengths[left[fitting - count]]
        rows.append(row + [left.pop(index) for index in reversed(taken)])
    return sorted(rows, key=lambda row: -sum(lengths[sequence] for sequence in row))
