"""Playing one process's share of the hosted slots."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import accumulate
from typing import Any

import grpc

from headrace import envs
from headrace.config import Config
from headrace.envs.gymnasium_slots import GymnasiumSlots
from headrace.episodes import Tally
from headrace.errors import HeadraceError, InputError
from headrace.play import Player
from headrace.services.env_gateway.guard import Watchdog
from headrace.services.env_gateway.layout import Share
from headrace.v1.play_pb2 import ROLE_EVALUATION, ROLE_HOSTED, Placement
from headrace.waiting import together


async def host(
    config: Config, share: Share, collector: grpc.aio.Channel, leaving: asyncio.Event, watchdog: Watchdog
) -> None:
    """Plays until cancelled, or until `leaving` is set and each stream has finished its segment."""
    factory = envs.factory_of(config.env)

    def make(width: int) -> envs.Slots:
        if share.threaded:
            return GymnasiumSlots(lambda _: factory(), width, threaded=True)
        return envs.slots(factory, width, share.physics_threads)

    async def stream(first_slot: int, width: int) -> None:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1) if share.threaded else None

        async def call(work: Callable[..., Any], *arguments: Any) -> Any:
            return await loop.run_in_executor(thread, work, *arguments) if thread else work(*arguments)

        with closing(await call(watchdog.guard, partial(make, width), width, config.env.step_timeout)) as slots:
            seeds = envs.seeds(config.seed, first_slot, width, share.evaluation)
            placement = Placement(first_slot=first_slot, role=ROLE_EVALUATION if share.evaluation else ROLE_HOSTED)
            while not leaving.is_set():
                observation = await call(slots.reset, seeds)
                player = Player(
                    slots.spaces,
                    observation,
                    Tally(width),
                    lambda actions, _: call(slots.step, actions),
                    placement,
                    leaving,
                )
                try:
                    # Each evaluation starts from the same states, so one that is cut off must start again.
                    await player.play(collector, reconnect=not share.evaluation)
                except InputError as error:
                    raise HeadraceError(f"the environment's step is unusable: {error}") from None
                await asyncio.sleep(0.2)  # if the run has ended, the gateway is about to hear of it

    firsts = accumulate(share.widths, initial=share.first_slot)
    await together(*map(stream, firsts, share.widths))
