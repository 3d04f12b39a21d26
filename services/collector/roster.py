"""Handing the members of groups to the streams that want episodes, and serving their turns."""

import asyncio
import logging
import secrets
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from headrace import chat_wire
from headrace.agent_config import AgentConfig
from headrace.chat import Ending, OutOfContext
from headrace.chat_wire import ChatRemote, Outbox
from headrace.errors import InputError
from headrace.services.collector.conversation import Conversation
from headrace.services.collector.sampler import Party, Sampler
from headrace.services.collector.term import STREAM_SECONDS
from headrace.v1 import chat_pb2 as pb
from headrace.v1.play_pb2 import PlayResponse
from headrace.waiting import Latest, first

log = logging.getLogger(__name__)
_TICK_SECONDS = 0.25
_UNWANTED_SECONDS = 2.0


@dataclass(eq=False)
class Team:
    """A group while it is played."""

    party: Party
    unplayed: list[int]
    """The members that no stream has taken."""
    playing: set["_Episode"] = field(default_factory=set)
    ended: list[tuple[Conversation, Ending]] = field(default_factory=list)
    over: asyncio.Event = field(default_factory=asyncio.Event)
    began: float = field(default_factory=time.monotonic)
    active: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class _Stream:
    remote: ChatRemote
    outbox: Outbox[PlayResponse] = field(default_factory=lambda: Outbox(PlayResponse))
    opened: float = field(default_factory=time.monotonic)
    numbers: "count[int]" = field(default_factory=count)
    episodes: dict[int, "_Episode"] = field(default_factory=dict)
    wanted: int = 0
    retired: bool = False

    def say(self) -> pb.ChatResponse:
        return self.outbox.open().chat


@dataclass(eq=False)
class _Episode:
    stream: _Stream
    number: int
    conversation: Conversation
    team: Team | None
    """None if it will not be trained on."""
    member: int = 0
    turn: asyncio.Task[None] | None = None
    heard: float = field(default_factory=time.monotonic)


class Roster:
    """`keep_deadlines` must be running."""

    def __init__(self, config: AgentConfig, sampler: Sampler) -> None:
        self._config, self._sampler = config, sampler
        self._streams: set[_Stream] = set()
        self._wanting: dict[_Stream, None] = {}  # in turn
        self._short: deque[Team] = deque()  # those with unplayed members
        self.teams: set[Team] = set()
        self.demand: Latest[int] = Latest()
        """How many more episodes are wanted than there are members to hand out."""
        self._closed = False

    async def serve(self, remote: ChatRemote) -> None:
        """Raises `Left` when the stream closes."""
        self._streams.add(stream := _Stream(remote))
        if self._closed:
            self._retire(stream)

        async def listen() -> None:
            async for request in remote.requests():
                self._hear(stream, request)

        try:
            await first(listen(), stream.outbox.send(remote.write))
        finally:
            self._streams.remove(stream)
            self._wanting.pop(stream, None)
            for episode in list(stream.episodes.values()):
                self._finish(episode, Ending("cancelled", cause="its stream was lost"))
            self._hand_out()

    async def play(self, team: Team) -> None:
        """Returns when every member has ended, or the team was stopped."""
        self.teams.add(team)
        self._short.append(team)
        self._hand_out()
        try:
            await asyncio.wait_for(team.over.wait(), self._config.env.group_timeout)
        except TimeoutError:
            self.stop(team, Ending("timed_out", cause="env.group_timeout"))
        finally:
            self.stop(team, Ending("cancelled", cause="the collector stopped"))
            self.teams.remove(team)
            self._sampler.forget(team.party.prompt)

    def stop(self, team: Team, ending: Ending) -> None:
        """Ends the members that are playing like this, and leaves out those that have not begun."""
        team.unplayed.clear()
        for episode in list(team.playing):
            self._cancel(episode, ending)
        team.over.set()
        self._hand_out()

    def close(self) -> None:
        """Starts no more episodes."""
        self._closed = True
        for stream in self._streams:
            self._retire(stream)
        for team in self.teams:
            team.unplayed.clear()
            self._check(team)
        self._hand_out()

    async def keep_deadlines(self) -> None:
        env = self._config.env
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            for team in self.teams:
                if not team.playing and now - team.active > (env.step_timeout if team.ended else _UNWANTED_SECONDS):
                    self.stop(team, Ending("cancelled"))  # nobody comes for the other members
                for episode in list(team.playing):
                    # A gateway keeps the time of its own environments, and knows better what hung.
                    timed = not episode.turn and not episode.stream.remote.opening.hosted
                    if timed and now - episode.heard > env.step_timeout:
                        self._cancel(episode, Ending("timed_out", cause="silent for env.step_timeout"))

    def _hand_out(self) -> None:
        stream = None
        while self._short and (self._wanting or not self._short[0].unplayed):
            team = self._short[0]
            if not team.unplayed:
                self._short.popleft()
                continue
            del self._wanting[stream := next(iter(self._wanting))]
            stream.wanted -= 1
            if stream.wanted:
                self._wanting[stream] = None
            member, number = team.unplayed.pop(0), next(stream.numbers)
            conversation = Conversation(self._config, self._sampler, team.party, member)
            stream.episodes[number] = episode = _Episode(stream, number, conversation, team, member)
            team.playing.add(episode)
            stream.say().starts.add(episode=number, group=team.party.number, member=member)
        # Only between groups, or one might be left with nobody to play the rest of it.
        if (
            stream
            and not self._short
            and not stream.remote.opening.evaluation
            and time.monotonic() - stream.opened > STREAM_SECONDS
        ):
            self._retire(stream)
        demand = sum(stream.wanted for stream in self._wanting) - sum(len(team.unplayed) for team in self._short)
        if demand != self.demand.value:
            self.demand.set(demand)

    def _retire(self, stream: _Stream) -> None:
        stream.retired = stream.say().retiring = True
        self._wanting.pop(stream, None)

    def _hear(self, stream: _Stream, request: pb.ChatRequest) -> None:
        for turn in request.turns:
            episode = stream.episodes.get(turn.episode) or self._unrecorded(stream, turn.episode)
            if episode.turn:
                raise InputError("an episode takes one turn at a time")
            episode.turn = asyncio.create_task(self._answer(episode, turn))
            _require_within_limit(len(stream.episodes))
        for finish in request.finishes:
            if finished := stream.episodes.get(finish.episode):
                self._finish(finished, chat_wire.read_finish(finish))
        if request.wanted and not stream.retired:
            stream.wanted += request.wanted
            _require_within_limit(stream.wanted + len(stream.episodes))
            self._wanting[stream] = None
        if request.wanted or request.finishes:
            self._hand_out()

    def _unrecorded(self, stream: _Stream, number: int) -> _Episode:
        """For a client that goes on with an episode whose own stream was lost."""
        conversation = Conversation(self._config, self._sampler, Party(secrets.randbits(16)), secrets.randbits(32))
        stream.episodes[number] = _Episode(stream, number, conversation, None)
        return stream.episodes[number]

    async def _answer(self, episode: _Episode, turn: pb.Turn) -> None:
        def say(kind: pb.ReplyKind.ValueType, content: str) -> None:
            episode.stream.say().replies.add(episode=episode.number, kind=kind, content=content)

        try:
            reply = await episode.conversation.reply(turn, lambda text: say(pb.REPLY_KIND_PIECE, text))
            episode.stream.say().replies.append(chat_wire.write_reply(episode.number, reply))
        except OutOfContext as error:
            say(pb.REPLY_KIND_NO_ROOM, str(error))
        except InputError as error:
            say(pb.REPLY_KIND_INVALID, str(error))
        except Exception as error:
            log.exception("a turn failed")
            say(pb.REPLY_KIND_INVALID, f"the turn failed: {type(error).__name__}")
        episode.turn, episode.heard = None, time.monotonic()

    def _finish(self, episode: _Episode, ending: Ending) -> None:
        del episode.stream.episodes[episode.number]
        team, untouched = episode.team, not (episode.turn or episode.conversation.turns)
        if episode.turn:
            episode.turn.cancel()
        ending = episode.conversation.close(ending)
        if team and ending.status == "cancelled" and untouched and not self._closed:
            team.playing.remove(episode)
            if not team.unplayed:
                self._short.appendleft(team)
            team.unplayed.append(episode.member)
        elif team:
            self._book(episode, team, ending)

    def _cancel(self, episode: _Episode, ending: Ending) -> None:
        assert episode.team
        episode.stream.say().cancels.add(episode=episode.number, reason=ending.cause)
        self._book(episode, episode.team, ending)

    def _book(self, episode: _Episode, team: Team, ending: Ending) -> None:
        episode.team, team.active = None, time.monotonic()
        team.playing.remove(episode)
        team.ended.append((episode.conversation, ending))
        self._check(team)

    def _check(self, team: Team) -> None:
        if not (team.playing or team.unplayed):
            team.over.set()


def _require_within_limit(episodes: int) -> None:
    if episodes > chat_wire.MAX_EPISODES:
        raise InputError(f"a stream may have {chat_wire.MAX_EPISODES:,} episodes that are wanted or running")
