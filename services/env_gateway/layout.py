"""How to divide a gateway's slots among streams, threads and processes, from what one step costs."""

import math
import time
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from headrace.config import Config
from headrace.envs import Slots

_MESSAGE_SECONDS = 0.00025  # the CPU time of one round trip, inference included
_WORKER_SECONDS = 0.002  # a round of steps that takes less is not worth a process
_OVERLAP_SECONDS = 0.006  # a round that takes more is worth a second stream
_BLOCKING_SECONDS = 0.05  # a round that takes more would keep other streams and clients waiting
_BLOCK_BYTES, _MAX_BLOCKS = 8 * 2**20, 8  # smaller blocks pass through the buffer while the next are collected
_TRIAL_SECONDS, _TRIAL_STEPS = 0.1, 50


@dataclass(frozen=True)
class Cost:
    """Of one step of one slot. Times are in seconds."""

    cpu: float
    idle: float
    batched: bool  # whether one call steps all slots, on threads of its own
    observation_bytes: int = 0

    @property
    def waits(self) -> bool:
        return self.idle > max(self.cpu, _MESSAGE_SECONDS)


@dataclass(frozen=True)
class Share:
    """What one process hosts."""

    first_slot: int
    widths: list[int]  # of its streams
    threaded: bool = False  # whether each slot has a thread of its own
    physics_threads: int = 1
    evaluation: bool = False


def measure(slots: Slots, count: int, batched: bool) -> Cost:
    """Times a few steps of a batch of `count`, with actions from the middle of their range."""
    with np.errstate(invalid="ignore"):
        middles = {
            key: np.nan_to_num(leaf.low / 2 + leaf.high / 2, posinf=0, neginf=0)
            for key, leaf in slots.spaces.action.items()
        }
    actions = {
        key: middles[key].clip(leaf.low, leaf.high).astype(leaf.dtype)[None].repeat(count, 0)
        for key, leaf in slots.spaces.action.items()
    }
    slots.reset(range(count))
    cpu: list[float] = []
    idle: list[float] = []
    while len(cpu) < _TRIAL_STEPS and sum(cpu) + sum(idle) < _TRIAL_SECONDS:
        wall, used = time.perf_counter(), time.thread_time()
        slots.step(actions)
        cpu.append(time.thread_time() - used)
        idle.append(time.perf_counter() - wall - cpu[-1])
    # The median, because other processes that are starting up now interrupt some of the steps.
    return Cost(fmean(cpu) / count, median(idle) / count, batched, slots.spaces.observation_bytes)


def plan(config: Config, cost: Cost, first_slot: int, cores: int) -> tuple[list[Share], bool]:
    """The shares, and whether each gets a worker process. If not, there is one, for the gateway itself."""
    count = config.env.count
    workers = _workers(count, cost, cores) if config.env.workers is None else min(config.env.workers, count)
    blocks = math.ceil(count * config.segment_steps * cost.observation_bytes / _BLOCK_BYTES)
    streams = config.env.streams or max(_streams(count, cost, workers, cores), min(blocks, _MAX_BLOCKS))
    widths = _widths(config, max(streams, workers))
    processes, shares = max(workers, 1), []
    for index in range(processes):
        start, stop = len(widths) * index // processes, len(widths) * (index + 1) // processes
        threads = min(math.ceil(cores / processes), max(widths))
        shares.append(Share(first_slot + sum(widths[:start]), widths[start:stop], cost.waits, threads))
    return shares, workers > 0


def _workers(count: int, cost: Cost, cores: int) -> int:
    # Batched physics uses every core from one process, so only its work in Python gains from more.
    worth = int(count * cost.cpu / (_WORKER_SECONDS * (10 if cost.batched else 1)))
    return min(cores, count, worth) if worth >= 2 else 0


def _streams(count: int, cost: Cost, workers: int, cores: int) -> int:
    if cost.waits:
        # A stream goes at the pace of its slowest slot, so they are as narrow as messages can be afforded.
        return math.ceil(cost.idle / (2 * _MESSAGE_SECONDS))
    processes = max(workers, 1)
    seconds = count * cost.cpu / (cores if cost.batched else processes)
    # With a second stream a process steps during the first one's inference, but for twice the messages.
    overlap = 2 if seconds > _OVERLAP_SECONDS else 1
    return processes * max(overlap, 1 if cost.batched else math.ceil(seconds / _BLOCKING_SECONDS))


def _widths(config: Config, streams: int) -> list[int]:
    """At least this many streams if there are the slots for it, and none wider than a batch."""
    count, batch = config.env.count, config.batch_items
    streams = min(count, max(streams, math.ceil(count / batch)))
    if config.algorithm.max_staleness == 0:
        # Whatever is left over from a batch would be dropped, so the width divides it.
        common = math.gcd(count, batch)
        width = max(n for n in range(1, count // streams + 1) if common % n == 0)
        return [width] * (count // width)
    return [count * (index + 1) // streams - count * index // streams for index in range(streams)]
