"""The learner's gRPC service: weights for collectors to act with, and weights to evaluate."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headrace import serving
from headrace.serving import Context, until_draining
from headrace.v1 import learner_pb2 as pb
from headrace.v1 import learner_pb2_grpc
from headrace.v1.play_pb2 import Episode
from headrace.waiting import Latest, first

SHARD_BYTES = 2 * 2**20


class Published(NamedTuple):
    version: int
    weights: bytes

    def shards(self) -> Iterator[pb.Shard]:
        for start in range(0, len(self.weights), SHARD_BYTES):
            stop = start + SHARD_BYTES
            yield pb.Shard(version=self.version, data=self.weights[start:stop], last=stop >= len(self.weights))


@dataclass
class _Evaluation:
    published: Published
    episodes: asyncio.Future[list[Episode]] = field(default_factory=asyncio.Future)


class Publisher(learner_pb2_grpc.LearnerServiceServicer):
    def __init__(self) -> None:
        self.newest: Latest[Published] = Latest()
        self.closing = asyncio.Event()
        self._evaluations: asyncio.Queue[_Evaluation] = asyncio.Queue()

    async def evaluate(self, published: Published) -> list[Episode]:
        """Waits until some collector has played these weights."""
        self._evaluations.put_nowait(evaluation := _Evaluation(published))
        return await evaluation.episodes

    async def WatchWeights(
        self, request: pb.WatchWeightsRequest, context: Context
    ) -> AsyncIterator[pb.WatchWeightsResponse]:
        sent = None
        async with serving.statuses(context):
            while True:
                sent = await first(until_draining(self.closing), self.newest.after(sent))
                inline = sent.weights if len(sent.weights) <= SHARD_BYTES else b""
                yield pb.WatchWeightsResponse(version=sent.version, weights=inline)

    async def PullWeights(
        self, request: pb.PullWeightsRequest, context: Context
    ) -> AsyncIterator[pb.PullWeightsResponse]:
        async with serving.statuses(context):
            for shard in (await first(until_draining(self.closing), self.newest.get())).shards():
                yield pb.PullWeightsResponse(shard=shard)

    async def Evaluate(self, requests: Any, context: Context) -> None:  # type: ignore[override]
        async def hand_out() -> None:
            evaluation = await self._evaluations.get()
            try:
                for shard in evaluation.published.shards():
                    await context.write(pb.EvaluateResponse(shard=shard))
                async for report in requests:
                    if report.episodes and not evaluation.episodes.done():
                        evaluation.episodes.set_result(list(report.episodes))
            finally:
                if not evaluation.episodes.done():
                    self._evaluations.put_nowait(evaluation)

        async with serving.statuses(context):
            await first(until_draining(self.closing), hand_out())
