"""Held-out success of `calculator`: asynchronous, synchronous, and without the importance weights."""

import argparse

import runs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=3)
args = parser.parse_args()
runs.ENVIRONMENT["JAX_PLATFORMS"] = "cpu"

STALE = {"algorithm.max_staleness": 16, "env.count": 2176}
SETTINGS = {
    "asynchronous": {},
    "synchronous": {"algorithm.max_staleness": 0},
    "weights off": {"algorithm.importance": "off"},
}
for name, flags in SETTINGS.items():
    for seed in range(args.seeds):
        with runs.trained("calculator", flags | {"seed": seed}) as (run_dir, summary):
            if name == "asynchronous" and not seed:
                print(f"before: {runs.evaluate(run_dir, '--episodes', '1000', '--base')['success_rate']:.1%}")
            success = runs.evaluate(run_dir, "--episodes", "1000")["success_rate"]
        print(
            f"{name}, seed {seed}: {success:.1%} after {summary['updates']} updates, {summary['seconds']:.0f} s", end=""
        )
        print(f", {summary['episodes_per_second']:.0f} episodes/s, stopped by {summary['stop_reason']}", flush=True)
