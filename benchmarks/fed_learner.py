"""How busy `slow-tools-busy` keeps its learner, and how much is padding. Run it on an idle machine."""

import argparse
import time

import numpy as np
import runs

from headrace import configure, serving
from headrace.group import Group, Member, Tokens
from headrace.services.learner.token_device import TokenDevice

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=75, help="of each run")
args = parser.parse_args()
runs.ENVIRONMENT["JAX_PLATFORMS"] = "cpu"


def show(name: str, preset: str, flags: dict[str, object]) -> dict[str, float]:
    summary = runs.headrace(preset, {"stop.seconds": args.seconds} | flags)
    print(
        f"{name}: busy {summary['learner_busy']:.1%}, {summary['episodes_per_second']:.1f} episodes/s, "
        f"{summary['tokens_per_second']:,.0f} tokens/s, dropped {runs.dropped_share(summary):.1%}, "
        f"padding {summary['padding']:.1%}, {summary['compilations_after_warm_up']} compilations after warm-up",
        flush=True,
    )
    return summary


def from_memory(tokens_in_episode: float) -> float:
    """Tokens/s of the same updates on a batch that is already on the device, with nothing else running."""
    config, random = configure.build(configure.read("slow-tools-busy")), np.random.default_rng(0)
    device = TokenDevice(config)
    device.compile(state := device.initial_state({}, "none"))

    def member() -> Member:
        sequence, length = Tokens(), round(tokens_in_episode)
        sequence.add([3])
        sequence.add(random.integers(3, 32, length).tolist(), [-3.0] * length, 0)
        return Member([sequence], random.random(), 4, 8)

    groups = [Group.of([member() for _ in range(config.algorithm.group_size)]) for _ in range(config.batch_items)]
    packed, start = device.pack([(group.block(), 0, 1) for group in groups]), time.perf_counter()
    for _ in range(40):
        state = device.update(state, packed.batch).state
    return 40 * packed.contents.tokens / (time.perf_counter() - start)


show("staleness 0", "slow-tools-busy", {"algorithm.max_staleness": 0})
fed = show("its own settings", "slow-tools-busy", {})
serving.keep_freed_memory()
print(f"fed from memory: {from_memory(fed['tokens_per_second'] / fed['episodes_per_second']):,.0f} tokens/s")
tenfold = {"env.kwargs.turns": 2, "env.kwargs.spread": 10, "env.kwargs.mean_seconds": 0.01, "agent.max_turns": 20}
show("2 to 20 turns", "slow-tools", tenfold | {"sampler.context_tokens": 256, "stop.seconds": args.seconds / 2})
