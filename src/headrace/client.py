"""Drive your own Gymnasium environments against a running gateway. This needs only the base install."""

import asyncio
import secrets
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc
import gymnasium as gym

from headrace import envs, rpc
from headrace.codec import Arrays
from headrace.episodes import Tally
from headrace.errors import InputError
from headrace.play import Player
from headrace.step import Step
from headrace.v1.play_pb2 import DescribeRequest, DescribeResponse, Episode
from headrace.v1.play_pb2_grpc import PlayServiceStub
from headrace.waiting import together


@dataclass
class Played:
    """What a client did."""

    steps: int = 0
    episodes: int = 0
    returns: deque[float] = field(default_factory=lambda: deque(maxlen=100))
    """Of the latest 100 episodes."""


def play(env: gym.Env[Any, Any] | envs.Factory | str, address: str, **options: Any) -> Played:
    """Steps `env` with the run's policy until the run ends. The options are those of `play_async`."""
    return asyncio.run(play_async(env, address, **options))


async def play_async(
    env: gym.Env[Any, Any] | envs.Factory | str,
    address: str,
    *,
    count: int = 1,
    seed: int | None = None,
    steps: int | None = None,
    token: str | None = None,
    patience: float = 60.0,
) -> Played:
    """`play`, for a program that already has an event loop, such as a notebook.

    Args:
        env: An environment, which stays yours to close; a function that makes one; or a Gymnasium id.
        address: The gateway, as `HOST:PORT` or `unix:PATH`.
        count: How many environments to make and step as a batch.
        seed: Seeds their first episodes. Random by default.
        steps: Leave at the first end of a segment after this many steps in all.
        token: The gateway's token. `HEADRACE_TOKEN` by default.
        patience: Seconds to wait for a gateway that is not there yet, or has gone.

    Raises:
        headrace.rpc.StatusError: The gateway refused the environment, or stayed away.
    """
    if count < 1 or (count > 1 and isinstance(env, gym.Env)):
        raise InputError("count must be 1 for an environment, and at least 1 for an id or a factory")
    factory = _factory(env)
    seed = secrets.randbits(32) if seed is None else seed
    metadata = rpc.credentials(token)
    played, leaving = Played(), asyncio.Event()

    async def step(slots: envs.Slots, actions: Arrays, _: bool) -> Step:
        outcome = slots.step(actions)
        played.steps += len(outcome.reward)
        if steps is not None and played.steps >= steps:
            leaving.set()
        return outcome

    def record(episodes: list[Episode]) -> None:
        played.episodes += len(episodes)
        played.returns.extend(episode.total_reward for episode in episodes)

    async with rpc.channel(address) as channel:
        run = await describe(channel, address, metadata, patience)
        if run.HasField("chat"):
            raise InputError("the run trains a language model: use headrace.agent_client")
        if run.real_time:
            raise InputError("the run is in real time: use headrace.realtime")
        streams = -(-count // run.max_slots)
        with ExitStack() as stack:
            players = []
            for index in range(streams):
                start, stop = count * index // streams, count * (index + 1) // streams
                slots = envs.slots(factory, stop - start)
                if not isinstance(env, gym.Env):
                    stack.enter_context(closing(slots))
                observation = slots.reset(envs.seeds(seed, start, stop - start))
                tally, stepper = Tally(stop - start), partial(step, slots)
                players.append(Player(slots.spaces, observation, tally, stepper, leaving=leaving, on_episodes=record))
            await together(*(player.play(channel, metadata, patience) for player in players))
    return played


def _factory(env: gym.Env[Any, Any] | envs.Factory | str) -> envs.Factory:
    if isinstance(env, str):
        return partial(envs.make, env, {})
    # The wrapper keeps batched physics from standing in for the very instance that we were given.
    return partial(gym.Wrapper, env) if isinstance(env, gym.Env) else env


async def describe(
    channel: grpc.aio.Channel, address: str, metadata: list[tuple[str, str]], patience: float
) -> DescribeResponse:
    stub: Any = PlayServiceStub(channel)
    try:
        async with asyncio.timeout(patience):
            run: DescribeResponse = await rpc.retrying(
                lambda: stub.Describe(DescribeRequest(), metadata=metadata, wait_for_ready=True)
            )
    except TimeoutError:
        message = f"no gateway with a run answered at {address} within {patience:g} s"
        raise rpc.StatusError(grpc.StatusCode.UNAVAILABLE, message) from None
    return run
