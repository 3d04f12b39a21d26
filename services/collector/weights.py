"""Getting weights from the learner."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import grpc

from headrace import rpc
from headrace.services.collector.term import Inference, Policy
from headrace.v1 import learner_pb2 as pb
from headrace.v1.play_pb2 import Episode
from headrace.waiting import Latest

if TYPE_CHECKING:
    from headrace.v1.learner_pb2_grpc import LearnerServiceAsyncStub


async def follow(learner: "LearnerServiceAsyncStub", engine: Inference, newest: Latest[Policy]) -> None:
    """Keeps `newest` at the learner's latest version. Inference picks it up at its next step."""

    async def watch() -> None:
        held = -1
        async for announced in learner.WatchWeights(pb.WatchWeightsRequest(), wait_for_ready=True):
            if announced.version <= held:
                continue
            if announced.weights:
                policy = engine.load(announced.version, announced.weights)
            else:
                policy = await receive(learner.PullWeights(pb.PullWeightsRequest()), engine)
            held = policy.version
            newest.set(policy)

    while True:
        await rpc.retrying(watch)
        await asyncio.sleep(rpc.RETRY_SECONDS)


@asynccontextmanager
async def evaluation(
    learner: "LearnerServiceAsyncStub", engine: Inference
) -> AsyncIterator[tuple[Coroutine[Any, Any, Policy], list[Episode]]]:
    """A wait for the next weights to evaluate, and a list for their episodes, which is reported on leaving."""
    call: Any = learner.Evaluate(wait_for_ready=True)
    episodes: list[Episode] = []
    try:
        yield receive(call, engine), episodes
        await call.write(pb.EvaluateRequest(episodes=episodes))
        await call.done_writing()
        await call.code()
    except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
        raise rpc.StatusError(grpc.StatusCode.UNAVAILABLE, "lost the learner") from None
    finally:
        call.cancel()


async def receive(responses: AsyncIterable[Any], engine: Inference) -> Policy:
    """Joins one version's shards, and loads them while inference goes on."""
    pieces = []
    async for response in responses:
        pieces.append(response.shard.data)
        if response.shard.last:
            return await asyncio.to_thread(engine.load, response.shard.version, b"".join(pieces))
    raise rpc.StatusError(grpc.StatusCode.UNAVAILABLE, "the learner stopped before the last shard")
