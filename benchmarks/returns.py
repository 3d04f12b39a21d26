"""What the untuned presets reach in 1M steps, and how soon `cartpole` is solved."""

import argparse
from statistics import fmean

import runs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--preset", default="ppo")
parser.add_argument("--envs", nargs="*", default=["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"])
parser.add_argument("--seeds", type=int, default=3)
args = parser.parse_args()

for cold in True, False:
    runs.headrace("cartpole", {"stop.updates": 1})
    summaries = [runs.headrace("cartpole", {"seed": seed}, cold) for seed in range(args.seeds)]
    outcomes = [(summary["stop_reason"], round(summary["seconds"], 1)) for summary in summaries]
    print(f"cartpole{', with nothing compiled yet' * cold}: {outcomes}", flush=True)
for env in args.envs:
    summaries = [runs.headrace(args.preset, {"env.id": env, "seed": seed}) for seed in range(args.seeds)]
    returns = [round(summary["mean_return"]) for summary in summaries]
    print(
        f"{args.preset} on {env}: {fmean(returns):,.0f} {returns}, in {fmean(s['seconds'] for s in summaries):.0f} s",
        flush=True,
    )
