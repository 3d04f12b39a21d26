"""Off-policy learning on HalfCheetah-v5. Name the parts to run, or none for all.

speed    SAC's gradient steps/s beside SBX's, at matched work
ours     the `sac` preset's time to a return of 5,000
sbx      the same for SBX's SAC, which takes 12 minutes a seed
curves   each preset's return along the way
"""

import argparse
import json

import runs

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("parts", nargs="*", default=["speed", "ours", "sbx", "curves"])
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--limit", type=float, default=900, help="seconds to allow for the return")
parser.add_argument("--steps", type=int, default=300_000, help="of each curve")
args = parser.parse_args()
runs.ENVIRONMENT["JAX_PLATFORMS"] = "cpu"

CHEETAH, SBX = {"env.id": "HalfCheetah-v5"}, {"algorithm": "sac", "envs": 1}
MATCHED = {"network.hidden": "256,256", "algorithm.critic_hidden": "256,256", "algorithm.atoms": 1}
MATCHED |= {"algorithm.actor_every": 1, "algorithm.gradient_steps": 256, "algorithm.sample_size": 256}
for seed in range(args.seeds):
    if "speed" in args.parts:
        ours = runs.headrace("sac", CHEETAH | MATCHED | {"seed": seed, "stop.seconds": 30, "algorithm.start_steps": 0})
        theirs = runs.peer("sbx", SBX | {"seed": seed, "seconds": 25})["steps_per_second"]
        rate, busy = ours["steps_per_second"], ours["learner_busy"]
        print(f"gradient steps/s: Headrace {rate:.0f}, busy {busy:.1%}; SBX {theirs:.0f}")
    if "ours" in args.parts:
        ours = runs.headrace("sac", CHEETAH | {"seed": seed, "stop.mean_return": 5000, "stop.seconds": args.limit})
        print(
            f"Headrace: {ours['mean_return']:.0f} after {ours['seconds']:.0f} s and {ours['env_steps']} steps",
            flush=True,
        )
    if "sbx" in args.parts:
        print(f"SBX: {runs.peer('sbx', SBX | {'seed': seed, 'seconds': args.limit, 'target': 5000})}", flush=True)
    for preset in ["sac", "td3", "flashsac"] * ("curves" in args.parts):
        with runs.trained(preset, CHEETAH | {"seed": seed, "stop.env_steps": args.steps}) as (run_dir, summary):
            rows = list(map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines()))
        marks = range(50_000, args.steps + 1, 50_000)
        curve = {mark: round(next(row for row in rows if row["env_steps"] >= mark)["mean_return"]) for mark in marks}
        print(f"{preset}: {curve} in {summary['seconds']:.0f} s", flush=True)
