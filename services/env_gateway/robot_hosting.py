"""Hosting simulated robots, each on a thread, through the same client that a real one uses."""

import asyncio
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from headrace import envs, realtime, rpc
from headrace.realtime.robot import make_robot
from headrace.realtime_config import RealtimeConfig
from headrace.run_feed import RunFeed
from headrace.v1.buffer_pb2 import JoinRequest
from headrace.waiting import first, together


async def host(config: RealtimeConfig, feed: RunFeed, buffer: Any, collector: str, draining: asyncio.Event) -> None:
    """Plays until cancelled, or until `draining` is set. With `env.count` 0 it only gives the run its spaces."""
    timing, leaving, threads = config.timing, threading.Event(), ThreadPoolExecutor(config.env.count or 1, "robot")
    clock = realtime.Clock(timing.clock == "virtual", timing.latency, timing.late_share, timing.synchronous)

    def play(**options: Any) -> None:
        robot = make_robot(config.env.id, config.env.kwargs)
        operator = getattr(robot, "operator", lambda: None)
        with tempfile.TemporaryDirectory(prefix="headrace-spool-") as spool:
            try:
                options |= {"operator": operator, "spool": spool, "patience": None, "clock": clock, "leaving": leaving}
                envs.blamed(partial(realtime.play, robot, collector, **options))
            except rpc.StatusError as error:
                raise rpc.as_input_error(error) from None

    def in_thread(**options: Any) -> asyncio.Future[None]:
        return asyncio.get_running_loop().run_in_executor(threads, partial(play, **options))

    async def play_all() -> None:
        await in_thread(episodes=0)
        joined = await rpc.call(
            buffer.Join, JoinRequest(spaces=(await feed.spaces()).to_proto(), slots=config.env.count)
        )
        await together(*(in_thread(seed=seed) for seed in envs.seeds(config.seed, joined.first_slot, config.env.count)))

    async def leave_on_drain() -> None:
        await draining.wait()
        leaving.set()
        await asyncio.Future()

    try:
        await first(play_all(), leave_on_drain())
    finally:
        leaving.set()
        threads.shutdown(wait=False)
