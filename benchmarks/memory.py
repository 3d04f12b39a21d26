"""The resident memory of all of a `halfcheetah` run's processes, for each minute of a long run."""

import argparse
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import runs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--minutes", type=int, default=10)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    command = runs.command("halfcheetah", Path(folder) / "run", {"stop.seconds": 60 * args.minutes + 10})
    launcher = psutil.Process(subprocess.Popen(command, env=runs.ENVIRONMENT).pid)
    start = time.monotonic()
    for minute in range(1, args.minutes + 1):
        samples = []
        while time.monotonic() < start + 60 * minute:
            time.sleep(1)
            sizes: dict[str, float] = defaultdict(float)
            for process in [launcher, *launcher.children(recursive=True)]:
                with suppress(psutil.Error):
                    words = process.cmdline()
                    sizes[words[words.index("serve") + 1] if "serve" in words else process.name()] += (
                        process.memory_info().rss / 1e6
                    )
            samples.append(sizes)
        peak = max(samples, key=lambda sizes: sum(sizes.values()))
        print(
            f"minute {minute}: at most {sum(peak.values()):.0f} MB", {k: round(v) for k, v in peak.items()}, flush=True
        )
    launcher.wait()
