"""Who holds which cells of the KV cache."""

from collections.abc import Sequence

import numpy as np

from headrace.codec import Array


class Context:
    """The cached start of one sequence. It may be evicted whenever it is idle, and is then computed again."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.cells: Array = np.zeros(0, np.int32)
        """One for each token, and while it is in use one for each token to come."""
        self.version = -1
        """Of the weights that computed it, if it is a group's prompt."""
        self.forgotten = False


class Cells:
    """Cells 1 to `count`. One that several contexts share is free once the last has let go."""

    def __init__(self, count: int) -> None:
        self._free, self.free = np.arange(count, 0, -1, dtype=np.int32), count
        self._holders = np.zeros(count + 1, np.int32)
        self._idle: dict[Context, None] = {}  # the longest idle first

    def reserve(self, context: Context, tokens: Sequence[int], cells: int) -> bool:
        """Keeps what the context has of the start of `tokens`, and brings it to this many cells, if there is room."""
        self._idle.pop(context, None)
        self._shrink(context, _common(context.tokens, tokens))
        needed = cells - len(context.cells)
        while self.free < needed and self._idle:
            self.drop(next(iter(self._idle)))
        if self.free < needed:
            self.rest(context)
            return False
        self.free -= needed
        taken = self._free[self.free : self.free + needed][::-1]
        self._holders[taken] = 1
        context.cells = np.concatenate([context.cells, taken])
        return True

    def share(self, source: Context, context: Context, tokens: Sequence[int]) -> None:
        """Makes the context what the source has of the start of `tokens`, and leaves it idle."""
        self.drop(context)
        length = _common(source.tokens, tokens)
        context.tokens, context.cells = source.tokens[:length], source.cells[:length]
        self._holders[context.cells] += 1
        self.rest(context)

    def rest(self, context: Context) -> None:
        self._shrink(context, len(context.tokens))
        if context.tokens:
            self._idle[context] = None

    def drop(self, context: Context) -> None:
        self._idle.pop(context, None)
        self._shrink(context, 0)

    def _shrink(self, context: Context, length: int) -> None:
        del context.tokens[length:]
        if length < len(context.cells):
            context.cells, spare = context.cells[:length], context.cells[length:]
            self._holders[spare] -= 1
            freed = spare[self._holders[spare] == 0]
            self._free[self.free : self.free + len(freed)] = freed[::-1]
            self.free += len(freed)


def _common(ours: list[int], theirs: Sequence[int]) -> int:
    if ours == theirs[: len(ours)]:
        return len(ours)
    return next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(theirs))
