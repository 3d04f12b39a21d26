"""Episodes to read, as plain text."""

import re
from collections.abc import Iterable

from headrace.run_dir import RunDir
from headrace.v1.play_pb2 import Episode

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would act on them


def write(run: RunDir, updates: int, episodes: Iterable[Episode]) -> None:
    if text := "".join(f"{episode.transcript}\n\n" for episode in episodes if episode.transcript):
        run.transcripts.mkdir(exist_ok=True)
        with (run.transcripts / f"update-{updates:06}.txt").open("a", encoding="utf-8") as file:
            file.write(_CONTROLS.sub(lambda found: repr(found[0])[1:-1], text))
