"""Tokens/s of the sampler beside `transformers.generate`, with SmolLM2-135M-Instruct in float32.

Both sample one reply to each of a batch of prompts, whose lengths are uneven, as are the replies'. Only the
tokens that were asked for count, and the time includes the prompts'. Run it on an idle machine.
"""

import argparse
import asyncio
import time
from statistics import median

import numpy as np
import torch
import transformers

from headrace import configure, serving
from headrace.services.collector.kv_cache import Context
from headrace.services.collector.sampler import Party, Sampler
from headrace.waiting import first

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
parser.add_argument("--longest", type=int, default=128, help="tokens in a prompt; the shortest has an eighth of that")
args = parser.parse_args()
serving.keep_freed_memory()
config = configure.build({"algorithm.name": "grpo", "env.count": 0, "sampler.context_tokens": args.longest + 128})
sampler = Sampler(config)
sampler.newest.set(sampler.policy(0, sampler.model.first_trained(0)))
model = transformers.AutoModelForCausalLM.from_pretrained(config.model.id, dtype=torch.float32)


async def ours(prompts: list[list[int]], lengths: list[int]) -> list[int]:
    """A reply may end before its limit, so this tells how long each was."""

    async def reply(number: int) -> int:
        context = Context()
        drawn = [
            piece
            async for piece in sampler.generate(Party(number), context, prompts[number], lengths[number], [number])
        ]
        sampler.forget(context)
        return sum(len(piece.tokens) for piece in drawn)

    return await asyncio.gather(*map(reply, range(len(prompts))))


def theirs(prompts: list[list[int]], lengths: list[int]) -> None:
    width = max(map(len, prompts))
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    steps = {"min_new_tokens": max(lengths), "max_new_tokens": max(lengths)}
    model.generate(tokens, attention_mask=tokens > 0, do_sample=True, top_k=0, **steps)


async def compare() -> None:
    random = np.random.default_rng(0)
    theirs([[5] * 8], [2])
    for batch in args.batches:
        rates = []
        for _ in range(3):
            prompts = [
                random.integers(100, 20_000, length).tolist()
                for length in random.integers(args.longest // 8, args.longest + 1, batch)
            ]
            start = time.perf_counter()
            lengths = await ours(prompts, random.integers(16, 129, batch).tolist())
            middle = time.perf_counter()
            theirs(prompts, lengths)
            rates.append((sum(lengths) / (middle - start), sum(lengths) / (time.perf_counter() - middle)))
        here, there = map(median, zip(*rates, strict=True))
        print(
            f"batch {batch}: Headrace {here:.0f} tokens/s, transformers {there:.0f}, ratio {here / there:.2f}",
            flush=True,
        )


asyncio.run(first(compare(), sampler.run()))
