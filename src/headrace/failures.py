"""One failure costs only its episode. This tells when every episode fails, and so nothing works."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from headrace.chat import NO_ROOM, SCORED, Ending
from headrace.chat_link import Episode
from headrace.errors import HeadraceError, InputError

log = logging.getLogger(__name__)

_TRIAL_GROUPS = 8
_BACK_OFF_SECONDS = 1.0
_OUTAGE_SECONDS = 600.0
_MAX_LOGGED = 100


class FailureWatch:
    def __init__(self, play: Callable[[Episode], Awaitable[Ending]], group_size: int, strict: bool = True) -> None:
        """If `strict`, it raises when the first few groups all fail throughout, or all episodes do for ten minutes."""
        self._play, self._trials, self._strict = play, _TRIAL_GROUPS * group_size, strict
        self._begun = self._failed_trials = self._in_a_row = 0
        self._failing_since = 0.0
        self._logged: set[str] = set()

    async def play(self, episode: Episode) -> Ending:
        if self._in_a_row > self._trials:
            await asyncio.sleep(_BACK_OFF_SECONDS)
        trial, self._begun = self._begun < self._trials, self._begun + 1
        try:
            ending = await self._play(episode)
        except InputError as error:
            ending = Ending("failed", cause="its messages were refused", detail=str(error))
        if ending.status in SCORED and not episode.turns:
            ending = Ending("failed", cause=NO_ROOM)
        if ending.status in SCORED:
            self._in_a_row = 0
        else:
            self._failed_trials += trial
            self._count(ending)
        return ending

    def _count(self, ending: Ending) -> None:
        if ending.cause not in self._logged and len(self._logged) < _MAX_LOGGED:
            self._logged.add(ending.cause)
            log.warning("an episode could not be scored: %s\n%s", ending.cause, ending.detail)
        self._in_a_row += 1
        if self._in_a_row <= self._trials:
            self._failing_since = time.monotonic()
        outage = time.monotonic() - self._failing_since > _OUTAGE_SECONDS
        if self._strict and (outage or self._failed_trials == self._trials):
            which = "every episode for ten minutes" if outage else f"each of the first {self._trials} episodes"
            last_line = "".join(f": {line:.300}" for line in ending.detail.strip().splitlines()[-1:])
            raise HeadraceError(f"{which} failed, the last as {ending.cause}{last_line}")
