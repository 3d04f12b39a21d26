"""Steps/s of `halfcheetah` beside SBX with EnvPool, taking turns. Run it on an idle machine."""

import argparse
from statistics import median

import runs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--envs", type=int, nargs="+", default=[64, 256])
parser.add_argument("--seconds", type=float, default=30, help="of each run")
parser.add_argument("--seeds", type=int, default=3)
args = parser.parse_args()
runs.ENVIRONMENT["JAX_PLATFORMS"] = "cpu"

for count in args.envs:
    ours, theirs = [], []
    for seed in range(args.seeds):
        summary = runs.headrace("halfcheetah", {"env.count": count, "seed": seed, "stop.seconds": args.seconds})
        ours.append(round(summary["steps_per_second"]))
        theirs.append(
            round(runs.peer("sbx", {"envs": count, "seed": seed, "seconds": args.seconds})["steps_per_second"])
        )
    print(f"{count} envs: Headrace {median(ours):,} {ours}, SBX {median(theirs):,} {theirs}", end=", ")
    print(f"ratio {median(ours) / median(theirs):.2f}", flush=True)
