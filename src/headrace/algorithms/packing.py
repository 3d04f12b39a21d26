"""Packing sequences into rows of a few fixed lengths."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

_GOOD_PADDING = 0.02
_EIGHTHS = 1, 2, 4, 6, 8
_MAX_CANDIDATES = 256  # for one row, so that the time stays linear where no exact fit exists


class Round(NamedTuple):
    """What the devices take at one time."""

    length: int
    rows: list[list[int]]  # for each device at most, the sequences that it holds


def buckets(longest: int, multiple: int) -> list[int]:
    """The lengths to compile, in increasing order. The short ones are for what is left over."""
    return sorted({math.ceil(longest * eighths / 8 / multiple) * multiple for eighths in _EIGHTHS})


def pack(lengths: Sequence[int], sizes: Sequence[int], devices: int = 1, short_rows: bool = False) -> list[Round]:
    """Puts each sequence in one row. `sizes` are the buckets.

    Each row takes the longest sequence left, and whichever others fill it best. Attention costs the square of a
    row's length, so with `short_rows` its size is the shortest that fills well. Otherwise it is the longest that
    does, which keeps an accelerator busy.
    """
    left = sorted(range(len(lengths)), key=lengths.__getitem__)
    rows = []
    while left:
        longest, best = left.pop(), (math.inf, 0, list[int]())
        for size in [size for size in sorted(sizes, reverse=not short_rows) if size >= lengths[longest]]:
            taken, room = _best_fill(lengths, left, size - lengths[longest])
            if (best := min(best, (room / size, size, taken)))[0] <= _GOOD_PADDING:
                break
        rows.append((best[1], [longest, *map(left.pop, best[2])]))
    rows.sort(reverse=True)
    together = (rows[start : start + devices] for start in range(0, len(rows), devices))
    return [Round(some[0][0], [row for _, row in some]) for some in together]


def _best_fill(lengths: Sequence[int], left: list[int], room: int) -> tuple[list[int], int]:
    """The places in `left`, from the last, of those that fill the room best, and the room that remains."""
    fitting, sums = bisect.bisect_right(left, room, key=lengths.__getitem__), [1]
    # Bit n of sums[k] says whether some of the k longest that fit add up to n.
    while len(sums) <= min(fitting, _MAX_CANDIDATES) and not sums[-1] >> room:
        sums.append((sums[-1] | sums[-1] << lengths[left[fitting - len(sums)]]) & ((2 << room) - 1))
    total = sums[-1].bit_length() - 1
    taken, remaining = [], room - total
    for count in reversed(range(1, len(sums))):
        if not sums[count - 1] >> total & 1:
            taken.append(fitting - count)
            total -= lengths[left[fitting - count]]
    return taken[::-1], remaining
