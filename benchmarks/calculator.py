"""Held-out success of `calculator`: asynchronous, synchronous, and without the importance weights."""

import argparse
import json

import runs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=3)
args = parser.parse_args()
runs.ENVIRONMENT["JAX_PLATFORMS"] = "cpu"

STALE, OFF = {"algorithm.max_staleness": 16, "env.count": 2176}, {"algorithm.importance": "off"}
SETTINGS = {
    "asynchronous": {},
    "synchronous": {"algorithm.max_staleness": 0},
    "weights off": OFF,
    "staleness 16": STALE,
    "staleness 16, weights off": STALE | OFF,
}
with runs.trained("calculator", {"stop.updates": 1}) as (run_dir, _):
    print(f"before: {runs.evaluate(run_dir, '--episodes', '1000', '--base')['success_rate']:.1%}")
for seed in range(args.seeds):
    for name, flags in SETTINGS.items():
        with runs.trained("calculator", flags | {"seed": seed}) as (run_dir, summary):
            success = runs.evaluate(run_dir, "--episodes", "1000")["success_rate"]
            rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
            reached = next((f"{row['seconds']:.0f} s" for row in rows if row["success_rate"] >= 0.9), "never")
        print(
            f"{name}, seed {seed}: {success:.1%} after {summary['seconds']:.0f} s; 90% in training: {reached}",
            flush=True,
        )
