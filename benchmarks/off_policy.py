"""SAC on HalfCheetah-v5 beside SBX's: gradient steps/s at matched work, and the time to a return of 5,000."""

import argparse

import runs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--limit", type=float, default=900, help="seconds to allow for the return")
args = parser.parse_args()
runs.ENVIRONMENT["JAX_PLATFORMS"] = "cpu"

CHEETAH, SBX = {"env.id": "HalfCheetah-v5"}, {"algorithm": "sac", "envs": 1}
MATCHED = {"network.hidden": "256,256", "algorithm.critic_hidden": "256,256", "algorithm.atoms": 1}
MATCHED |= {"algorithm.actor_every": 1, "algorithm.gradient_steps": 256, "algorithm.sample_size": 256}
for seed in range(args.seeds):
    ours = runs.headrace("sac", CHEETAH | MATCHED | {"seed": seed, "stop.seconds": 40, "algorithm.start_steps": 0})
    theirs = runs.peer("sbx", SBX | {"seed": seed, "seconds": 30})["steps_per_second"]
    print(
        f"gradient steps/s: Headrace {ours['steps_per_second']:.0f}, busy {ours['learner_busy']:.1%}; SBX {theirs:.0f}"
    )

    ours = runs.headrace("sac", CHEETAH | {"seed": seed, "stop.mean_return": 5000, "stop.seconds": args.limit})
    print(f"Headrace: {ours['mean_return']} after {ours['seconds']:.0f} s and {ours['env_steps']} steps", flush=True)
    print(f"SBX: {runs.peer('sbx', SBX | {'seed': seed, 'seconds': args.limit, 'target': 5000})}", flush=True)
