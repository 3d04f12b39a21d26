"""The learner's loop: three stages that overlap, so that the device waits for nothing but data.

feed      takes the next batch, packs it, and copies it to the device
compute   runs the update
settle    commits it, publishes the weights, and keeps the books
"""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from itertools import count
from statistics import fmean
from typing import Any, NamedTuple

from headrace import checkpoints, compilation, rpc
from headrace.agent_config import AgentConfig
from headrace.algorithms import State
from headrace.configure import RunConfig
from headrace.errors import HeadraceError
from headrace.realtime_config import RealtimeConfig
from headrace.run_dir import RunDir
from headrace.services.learner import transcripts
from headrace.services.learner.control_device import ControlDevice
from headrace.services.learner.device import Device, Outcome, Packed, read_metrics
from headrace.services.learner.keeper import Keeper
from headrace.services.learner.metrics import MetricsLog
from headrace.services.learner.progress import Progress, Update
from headrace.services.learner.publisher import Published, Publisher
from headrace.services.learner.realtime_device import RealtimeDevice
from headrace.services.learner.replay_device import ReplayDevice
from headrace.spaces import Spaces
from headrace.v1 import buffer_pb2 as pb
from headrace.v1.chat_pb2 import STATUS_FAILED, STATUS_TIMED_OUT
from headrace.waiting import first

log = logging.getLogger(__name__)

_ROW_SECONDS = 0.5
_BOARD_SECONDS = 10.0
_STALL_SECONDS = 2.0
_COMMIT_GRACE_SECONDS = 3.0
_MAX_SKIPS_IN_A_ROW = 20


class _Fed(NamedTuple):
    version: int
    packed: Packed


class Loop:
    def __init__(
        self,
        run: RunDir,
        config: RunConfig,
        spaces: Spaces | None,
        buffer: Any,
        publisher: Publisher,
        progress: Progress,
        metrics: MetricsLog,
    ) -> None:
        self._run, self._config, self._spaces, self._buffer = run, config, spaces, buffer
        self._publisher, self._progress, self._metrics = publisher, progress, metrics
        self.keeper = Keeper(run, config, spaces, progress)
        self._unlogged: defaultdict[str, list[float]] = defaultdict(list)
        self._logged = progress.latest
        compilation.use_persistent_cache()
        self.compilations = compilation.Compilations()

    async def warm_up(self, version: int) -> None:
        """Publishes the first weights, then compiles the update while the first items are collected."""
        self._device = device = await asyncio.to_thread(self._make_device, version)
        state = await asyncio.to_thread(self._first_state)
        if isinstance(device, RealtimeDevice):
            self._progress.recount(await asyncio.to_thread(device.restore, state))
        self._publish(state, Published(version, await asyncio.to_thread(device.serialise_weights, state)))
        await asyncio.to_thread(device.compile, state)
        self.compilations.warm = True
        log.info("the update is compiled, on %s", device.description)

    async def train(self, epoch: int, stopping: asyncio.Event) -> None:
        """Returns at a `stop` key, or soon after `stopping` is set."""
        state, published = await self.keeper.committed.get()
        fed: asyncio.Queue[_Fed] = asyncio.Queue()
        computed: asyncio.Queue[tuple[_Fed, Outcome]] = asyncio.Queue(1)

        async def feed() -> None:
            if isinstance(self._device, ReplayDevice):
                async for blocks in self._stored(epoch):
                    await asyncio.to_thread(self._device.restore, blocks)
                log.info("the replay has %d steps from before", self._device.replay.steps)
            for version in count(published.version):
                taken = await rpc.call(self._buffer.Take, pb.TakeRequest(epoch=epoch, version=version))
                portions = [(portion.block, portion.start, portion.stop) for portion in taken.portions]
                fed.put_nowait(_Fed(version, await asyncio.to_thread(self._device.pack, portions)))
                await fed.join()  # so there are two batches on the device at most: one in use, and the next

        async def compute(state: State) -> None:
            while True:
                version, packed = await fed.get()
                fed.task_done()
                outcome = await asyncio.to_thread(self._device.update, state, packed.batch)
                state = outcome.state
                await computed.put((_Fed(version, packed._replace(batch=None)), outcome))

        async def settle() -> None:
            skips = 0
            while not self._progress.stop_reason():
                if (done := await first(stopping.wait(), computed.get())) is True:
                    return
                skips = skips + 1 if await self._settle(epoch, *done) else 0
                if skips == _MAX_SKIPS_IN_A_ROW:
                    raise HeadraceError(
                        f"{skips} updates in a row were not finite: check the scale of rewards and the learning rate"
                    )

        async def give_up() -> None:
            await stopping.wait()
            await asyncio.sleep(_COMMIT_GRACE_SECONDS)

        chores = [self.keeper.keep_latest(), self._keep_board()]
        if isinstance(self._config, AgentConfig):
            chores.append(self._keep_reporting(epoch))
        if self._config.eval.every_steps:
            chores.append(self.keeper.keep_best(self._config.eval.every_steps, self._publisher, self._metrics))
        try:
            await first(settle(), feed(), compute(state), give_up(), *chores)
        finally:
            self._write_row()

    async def archive_the_rest(self, epoch: int, patience: float) -> None:
        """Robots' episodes that were stored, but whose turn had not come."""
        if self.keeper.committed.value and isinstance(self._device, RealtimeDevice):
            stored = self._stored(epoch)
            while blocks := await asyncio.wait_for(anext(stored, None), patience):
                for block in blocks:
                    await asyncio.to_thread(self._device.keep, block)

    def _make_device(self, version: int) -> Device:
        if isinstance(self._config, AgentConfig):
            from headrace.services.learner.token_device import TokenDevice  # a control run need not import it

            return TokenDevice(self._config)
        assert self._spaces
        if isinstance(self._config, RealtimeConfig):
            return RealtimeDevice(self._config, self._spaces, version, self._run.episodes)
        if self._config.replay_items:
            return ReplayDevice(self._config, self._spaces, version)
        return ControlDevice(self._config, self._spaces)

    async def _stored(self, epoch: int) -> AsyncIterator[Sequence[bytes]]:
        blocks = 0
        while read := (await rpc.call(self._buffer.ReadReplay, pb.ReadReplayRequest(epoch=epoch, start=blocks))).blocks:
            yield read
            blocks += len(read)

    def _first_state(self) -> State:
        if own := self._run.latest_checkpoint():
            return self._device.initial_state(checkpoints.load_state(own), "all")
        if self._config.init_from:
            other = RunDir.checkpoint_of(self._config.init_from)[1]
            return self._device.initial_state(checkpoints.load_state(other), "weights")
        return self._device.initial_state({}, "none")

    async def _settle(self, epoch: int, fed: _Fed, outcome: Outcome) -> bool:
        """Returns whether the update was skipped."""
        reading = asyncio.to_thread(
            lambda: (self._device.serialise_weights(outcome.state), read_metrics(outcome.metrics))
        )
        commit = rpc.call(self._buffer.Commit, pb.CommitRequest(epoch=epoch, version=fed.version))
        # Weights go out only after their commit, which a learner that has been replaced cannot make.
        (weights, metrics), reply = await asyncio.gather(reading, commit)
        skipped, staleness = bool(metrics.pop("skipped")), fed.version - fed.packed.oldest_version
        self._progress.add(
            Update(outcome.seconds, staleness, fed.packed.contents, skipped),
            reply.ledger,
            [*reply.episodes, *fed.packed.episodes],
        )
        self._publish(outcome.state, Published(fed.version + 1, weights))
        transcripts.write(self._run, self._progress.totals["updates"], reply.episodes)
        for name, value in (metrics | {"staleness": staleness}).items():
            self._unlogged[name] += [] if math.isnan(value) else [value]
        if self._progress.latest.time - self._logged.time >= _ROW_SECONDS:
            self._write_row()
        return skipped

    def _publish(self, state: State, published: Published) -> None:
        self.keeper.committed.set((state, published))
        self._publisher.newest.set(published)

    def _write_row(self) -> None:
        if self._unlogged:
            means = {name: fmean(values) if values else None for name, values in self._unlogged.items()}
            self._metrics.write(self._progress.report(self._logged) | means)
            self._unlogged.clear()
            self._logged = self._progress.latest

    async def _report_failures(self, epoch: int) -> None:
        """Episodes come with commits. If they are all failing there are none, so this fetches them."""
        episodes = (await rpc.call(self._buffer.TakeEpisodes, pb.TakeEpisodesRequest(epoch=epoch))).episodes
        self._progress.book(episodes)
        transcripts.write(self._run, self._progress.totals["updates"], episodes)
        if any(episode.status in (STATUS_FAILED, STATUS_TIMED_OUT) for episode in episodes):
            self._metrics.write(self._progress.report(self._progress.latest))

    async def _keep_reporting(self, epoch: int) -> None:
        while True:
            before = self._progress.latest
            await asyncio.sleep(_STALL_SECONDS)
            if self._progress.latest is before:
                await self._report_failures(epoch)

    async def _keep_board(self) -> None:
        while True:
            await asyncio.sleep(_BOARD_SECONDS)
            await self._metrics.flush_board()
