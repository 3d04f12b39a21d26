"""Turning an agent run's episodes into items: wait for a lease, play a group, put it, and again."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from headrace import compilation
from headrace.agent_config import AgentConfig
from headrace.chat import SCORED, Ending
from headrace.chat_wire import ChatRemote
from headrace.group import Group
from headrace.llm.model import LanguageModel
from headrace.services.collector import weights
from headrace.services.collector.leases import Lease, Leases, Producer
from headrace.services.collector.roster import Roster, Team
from headrace.services.collector.sampler import Party, Sampler
from headrace.services.collector.term import Dismissed, Term
from headrace.v1.buffer_pb2 import PutRequest, ReleaseRequest
from headrace.v1.play_pb2 import Episode
from headrace.waiting import cancel, first, together

log = logging.getLogger(__name__)

_MAX_REPLACEMENTS = 3  # for each group that is put, or a task that is too hard or too easy would stall the run
_DRAIN_SECONDS = 7.0
_CHECK_SECONDS = 0.5
_TRANSCRIPT_SECONDS, _TRANSCRIPTS_OF_A_CAUSE, _MAX_CAUSES = 5.0, 3, 100


class Groups:
    """A collector's agent workload. `work` must be running."""

    def __init__(
        self, config: AgentConfig, leases: Leases, learner: Any, counters: Callable[[], dict[str, int]]
    ) -> None:
        """This compiles, so call it in a thread."""
        self._config, self._leases, self._learner, self._counters = config, leases, learner, counters
        compilation.choose_cpu_threads(LanguageModel(config.model).small)
        self._sampler = sampler = Sampler(config)
        self.term = Term(config, sampler, sampler.newest)
        self._roster = Roster(config, sampler)
        self._leased: dict[Team, Lease] = {}
        self._lanes: set[asyncio.Task[None]] = set()
        self._spare: list[Producer] = []
        self._asking = self._replaced = 0
        self._began = self._next_transcript = time.monotonic()
        self._causes: Counter[str] = Counter()
        self._stopped = asyncio.Event()

    async def work(self) -> None:
        try:
            await together(self._sampler.run(), self._roster.keep_deadlines(), self._cancel_stale(), self._supply())
        finally:
            self._stopped.set()
            await cancel(*self._lanes)

    async def serve(self, remote: ChatRemote) -> None:
        async def dismissal() -> None:
            await self._stopped.wait()
            raise Dismissed

        await first(dismissal(), self._evaluate(remote) if remote.opening.evaluation else self._roster.serve(remote))

    async def _supply(self) -> None:
        """Asks for a lease whenever episodes are wanted that no group in hand or in line will give."""
        settings, roster, failed = self._config.algorithm, self._roster, asyncio.Future[None]()
        most = (settings.max_staleness + 1) * settings.groups

        def lane_ended(lane: asyncio.Task[None]) -> None:
            self._lanes.discard(lane)
            if not lane.cancelled() and (error := lane.exception()) and not failed.done():
                failed.set_exception(error)

        async def ask() -> None:
            while True:
                await roster.demand.get(
                    lambda demand: demand > self._asking * settings.group_size and self._asking < most
                )
                self._asking += 1
                self._lanes.add(lane := asyncio.create_task(self._collect()))
                lane.add_done_callback(lane_ended)

        await first(ask(), self.term.closing.wait(), asyncio.wait_for(failed, None))
        roster.close()
        if roster.teams:
            await first(together(*(team.over.wait() for team in roster.teams)), asyncio.sleep(_DRAIN_SECONDS))
        for team in roster.teams:
            roster.stop(team, Ending("cancelled", cause="the collector stopped"))
        await asyncio.sleep(_CHECK_SECONDS)  # for the last words to reach the streams
        self._stopped.set()

    async def _collect(self) -> None:
        # A producer's puts go in order, and groups finish in any, so each group has a producer to itself.
        producer = self._spare.pop() if self._spare else Producer(self._leases, 1, "groups")
        lease = producer.ask()
        try:
            try:
                grant = await first(self.term.closing.wait(), self.term.granted(lease))
            finally:
                self._asking -= 1
            if self.term.closing.is_set():
                return
            team = Team(Party(grant.number), list(range(self._config.algorithm.group_size)))
            self._leased[team] = lease
            try:
                await self._roster.play(team)
            finally:
                lease.used = bool(team.ended)
                del self._leased[team]
            self._settle(producer, lease, team)
        finally:
            if producer.open:
                producer.release(lease)
            self._spare.append(producer)

    def _settle(self, producer: Producer, lease: Lease, team: Team) -> None:
        members = [talk.member(ending.reward) for talk, ending in team.ended if ending.status in SCORED]
        uniform = len({member.reward for member in members}) == 1
        replace = self._config.algorithm.equal_rewards == "replace" and self._replaced < _MAX_REPLACEMENTS
        reason = (
            "stale" if lease.gone else "failed" if len(members) < 2 else "equal_rewards" if uniform and replace else ""
        )
        if reason == "failed" and all(ending.status in (*SCORED, "cancelled") for _, ending in team.ended):
            reason = "abandoned"
        counters, kind = self._counters(), "stale" if lease.gone else "finished"
        if team.ended:
            counters |= {f"{kind}_groups": 1, f"{kind}_group_ms": round(1000 * (time.monotonic() - team.began))}
        if reason:
            self._replaced += reason == "equal_rewards"
            producer.release(lease, ReleaseRequest(reason=reason, episodes=self._records(team), counters=counters))
            return
        self._replaced = max(self._replaced - _MAX_REPLACEMENTS, -_MAX_REPLACEMENTS * self._config.algorithm.groups)
        group = Group.of(members)
        request = PutRequest(version=group.oldest_version, episodes=self._records(team), counters=counters)
        producer.put(lease, request, group.block)

    def _records(self, team: Team) -> list[Episode]:
        """A group's best and worst get a transcript, ever more rarely, and so do the first to fail for each cause."""
        now, told = time.monotonic(), set()
        scored = sorted((ended for ended in team.ended if ended[1].status in SCORED), key=lambda ended: ended[1].reward)
        if scored and now >= self._next_transcript:
            self._next_transcript = now + max(_TRANSCRIPT_SECONDS, (now - self._began) / 100)
            told = {scored[0][0], scored[-1][0]}
        records = []
        for talk, ending in team.ended:
            records.append(record := talk.record(ending))
            if ending.status in ("failed", "timed_out") and (
                ending.cause in self._causes or len(self._causes) < _MAX_CAUSES
            ):
                self._causes[ending.cause] += 1
                if self._causes[ending.cause] <= _TRANSCRIPTS_OF_A_CAUSE:
                    log.warning("an episode %s: %r", ending.status, ending.cause)
                    told.add(talk)
            if talk in told:
                record.transcript = talk.transcript(ending)
        return records

    async def _cancel_stale(self) -> None:
        """New weights tell which leases the buffer has dropped, sooner than the next renewal would."""
        policy, limit = None, self._config.algorithm.max_staleness
        while True:
            policy = await first(self.term.newest.after(policy), asyncio.sleep(_CHECK_SECONDS, policy))
            for team, lease in self._leased.items():
                if not team.over.is_set() and (
                    lease.gone or (policy and policy.version > lease.grant.result().version + limit)
                ):
                    lease.gone = True
                    self._roster.stop(team, Ending("cancelled", cause="stale"))

    async def _evaluate(self, remote: ChatRemote) -> None:
        """Gives a stream each evaluation that falls due, as one episode of each of the first held-out tasks."""
        roster = Roster(self._config, self._sampler)

        async def keep_evaluating() -> None:
            await roster.demand.get(lambda demand: demand > 0)
            while True:
                async with weights.evaluation(self._learner, self._sampler) as (receiving, episodes):
                    policy = await receiving
                    teams = [Team(Party(number, policy), [0]) for number in range(self._config.eval.episodes)]
                    await together(*map(roster.play, teams))
                    episodes += (talk.record(ending) for team in teams for talk, ending in team.ended)

        await first(self.term.closing.wait(), roster.serve(remote), keep_evaluating())
        raise Dismissed
