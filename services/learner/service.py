"""The life of a learner: register the run, train, then leave a checkpoint and a summary."""

import asyncio
import importlib
import logging
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace import checkpoints, rpc, serving
from headrace.agent_config import AgentConfig
from headrace.config import Config
from headrace.configure import RunConfig
from headrace.errors import InputError, one_line
from headrace.realtime_config import RealtimeConfig
from headrace.run_dir import RunDir
from headrace.run_feed import RunFeed
from headrace.services.learner.metrics import MetricsLog
from headrace.services.learner.progress import RATES, Progress
from headrace.services.learner.publisher import Publisher
from headrace.v1 import buffer_pb2 as pb
from headrace.v1 import learner_pb2_grpc
from headrace.v1.buffer_pb2_grpc import BufferServiceStub
from headrace.waiting import cancel, first

if TYPE_CHECKING:
    from headrace.services.learner.loop import Loop

log = logging.getLogger(__name__)
_LAST_CALLS_SECONDS = 3.0


class Learner:
    def __init__(self, run: RunDir, config: RunConfig, buffer: Any, launched: float) -> None:
        self._run, self._config, self._buffer = run, config, buffer
        checkpoint = run.latest_checkpoint()
        self._notes = checkpoints.load_notes(checkpoint) if checkpoint else None
        self._progress = Progress(config, launched, self._notes.progress if self._notes else {})
        self._metrics = MetricsLog(run)
        self._loop: Loop | None = None
        self._epoch = 0
        self.publisher = Publisher()

    async def run(self, draining: asyncio.Event) -> None:
        stopping = asyncio.Event()
        limit = self._config.stop.seconds
        deadline = asyncio.sleep(limit - self._progress.seconds) if limit else stopping.wait()
        stopper = asyncio.ensure_future(first(draining.wait(), deadline))
        stopper.add_done_callback(lambda _: stopping.set())
        try:
            await first(stopping.wait(), self._start())
            if self._loop and not stopping.is_set():
                await self._loop.train(self._epoch, stopping)
        except InputError:
            raise
        except Exception as error:
            # Without a checkpoint: if another learner has taken over, the run's checkpoints are its own.
            self._run.write_summary(self._summary("failed") | {"error": one_line(error)})
            raise
        finally:
            await cancel(stopper)
        await self._finish(self._progress.stop_reason() or ("interrupted" if draining.is_set() else "seconds"))

    async def _start(self) -> None:
        # JAX takes a second to import, in which the gateway can already make its environments.
        importing = asyncio.to_thread(importlib.import_module, "headrace.services.learner.loop")
        module, registered = await asyncio.gather(importing, self._register())
        feed = RunFeed()
        shapeless = isinstance(self._config, AgentConfig)
        spaces = None if shapeless else await first(feed.spaces(), feed.follow(self._buffer))
        self._loop = module.Loop(
            self._run, self._config, spaces, self._buffer, self.publisher, self._progress, self._metrics
        )
        await self._loop.warm_up(registered.version)

    async def _register(self) -> pb.RegisterResponse:
        config, notes = self._config, self._notes
        shaped = notes
        if not shaped and config.init_from and not config.env.id:  # or the first stream to call would set them
            shaped = checkpoints.load_notes(RunDir.checkpoint_of(config.init_from)[1])
        request = pb.RegisterRequest(
            run_id=self._run.id,
            config=config.model_dump_json(),
            batch_items=config.batch_items,
            max_staleness=config.algorithm.max_staleness,
            max_drop_share=config.algorithm.max_drop_share,
            replay_items=config.replay_items if isinstance(config, Config) else 0,
            keep_all=isinstance(config, RealtimeConfig),
            spaces=shaped.spaces.to_proto() if shaped and shaped.spaces else None,
            version=notes.version if notes else None,
            ledger=self._progress.ledger,
        )
        try:
            registered: pb.RegisterResponse = await rpc.call(self._buffer.Register, request)
        except rpc.StatusError as error:
            raise rpc.as_input_error(error) from None
        self._epoch = registered.epoch
        log.info("registered at epoch %d, version %d", registered.epoch, registered.version)
        return registered

    async def _finish(self, reason: str) -> None:
        summary = self._summary(reason)
        with suppress(TimeoutError):  # a checkpoint matters more than the buffer's last word
            async with asyncio.timeout(_LAST_CALLS_SECONDS if self._epoch else 0):
                if reason != "interrupted":  # or the other services should wait for a resume
                    await rpc.call(self._buffer.End, pb.EndRequest(epoch=self._epoch))
                books = await rpc.call(self._buffer.GetLedger, pb.GetLedgerRequest())
                self._progress.ledger = books.ledger
                summary["ledger"] = self._progress.report()["ledger"]
                summary["stale_by_stream"] = dict(books.stale_by_stream)
                summary["compilations_after_warm_up"] += books.counters["compilations_after_warm_up"]
                for kind in "finished", "stale":
                    if groups := books.counters[f"{kind}_groups"]:
                        summary[f"{kind}_group_seconds"] = books.counters[f"{kind}_group_ms"] / groups / 1000
        if self._loop:
            await self._loop.keeper.save()
            try:
                await self._loop.archive_the_rest(self._epoch, _LAST_CALLS_SECONDS)
            except TimeoutError:
                log.warning("the buffer did not answer, so any episodes that it still has wait for a resume")
        if (earlier := self._run.read_summary()).get("updates") == summary["updates"]:
            summary |= {key: earlier[key] for key in RATES if key in earlier}  # this launch made no update to measure
        self._run.write_summary(summary)
        await self._metrics.close()
        log.info("stopped: %s", reason)

    def _summary(self, reason: str) -> dict[str, Any]:
        compilations = self._loop.compilations.count if self._loop else 0
        return {"stop_reason": reason, **self._progress.report(), "compilations_after_warm_up": compilations}


async def serve(
    draining: asyncio.Event, *, listen: str, buffer: str, run: RunDir, config: RunConfig, launched: float
) -> None:
    """Trains until a `stop` key is reached or `draining` is set."""
    async with rpc.channel(buffer) as channel:
        learner = Learner(run, config, BufferServiceStub(channel), launched)
        add = partial(learner_pb2_grpc.add_LearnerServiceServicer_to_server, learner.publisher)
        async with serving.listening(listen, {"LearnerService": add}):
            await learner.run(draining)
            learner.publisher.closing.set()
