"""Trained episodes/s of `slow-tools` beside Tunix, taking turns. Run it on an idle machine."""

import argparse
from statistics import median

import runs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=60, help="of each of Headrace's runs")
parser.add_argument("--seeds", type=int, default=3)
args = parser.parse_args()
runs.ENVIRONMENT["JAX_PLATFORMS"] = "cpu"

for staleness, at_once in (3, 128), (8, 288):
    ours, theirs, dropped, oldest = [], [], [], []
    for seed in range(args.seeds):
        flags = {"algorithm.max_staleness": staleness, "env.count": at_once, "seed": seed}
        summary = runs.headrace("slow-tools", flags | {"stop.seconds": args.seconds})
        ours.append(round(summary["episodes_per_second"], 1))
        dropped.append(runs.dropped_share(summary))
        peer = runs.tunix({"staleness": staleness, "concurrency": at_once, "updates": 50})
        theirs.append(round(peer["episodes_per_second"], 1))
        oldest.append(peer["max_staleness_trained"])
    print(f"staleness {staleness}, {at_once} at once: Headrace {median(ours)} {ours}", end=", ")
    print(
        f"dropping at most {max(dropped):.2%}; Tunix {median(theirs)} {theirs}, at a staleness of up to {max(oldest)}",
        end="; ",
    )
    print(f"ratio {median(ours) / median(theirs):.2f}", flush=True)
