"""Getting weights from the learner."""

import asyncio
from collections.abc import AsyncIterable
from typing import TYPE_CHECKING, Any

import grpc

from headrace import rpc
from headrace.services.collector.engine import Engine, Policy
from headrace.v1 import learner_pb2 as pb
from headrace.waiting import Latest

if TYPE_CHECKING:
    from headrace.v1.learner_pb2_grpc import LearnerServiceAsyncStub


async def follow(learner: "LearnerServiceAsyncStub", engine: Engine, newest: Latest[Policy]) -> None:
    """Keeps `newest` at the learner's latest version. Streams pick it up at their next step."""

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


async def receive(responses: AsyncIterable[Any], engine: Engine) -> Policy:
    """Joins one version's shards, and loads them while inference goes on."""
    pieces = []
    async for response in responses:
        pieces.append(response.shard.data)
        if response.shard.last:
            return await asyncio.to_thread(engine.load, response.shard.version, b"".join(pieces))
    raise rpc.StatusError(grpc.StatusCode.UNAVAILABLE, "the learner stopped before the last shard")
