"""Bring your own text environment, or agent harness, to a running agent run. This needs only the base install."""

import asyncio
import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headrace import rpc
from headrace.agents import Agent, Environment, run_episode
from headrace.agents.blocking import interrupting
from headrace.chat import SCORED, Ending, Task
from headrace.chat_link import Episode, Link
from headrace.client import Played, describe
from headrace.errors import HeadraceError, InputError
from headrace.failures import FailureWatch


def play(environment: Callable[[Task], Environment], address: str, **options: Any) -> Played:
    """Plays episodes with the run's model until the run ends. The options are those of `play_async`."""
    return asyncio.run(play_async(environment, address, **options))


async def play_async(
    environment: Callable[[Task], Environment],
    address: str,
    *,
    agent: Callable[[], Agent] | None = None,
    count: int = 8,
    episodes: int | None = None,
    token: str | None = None,
    patience: float = 60.0,
) -> Played:
    """`play`, for a program that already has an event loop.

    Args:
        environment: Makes one episode's environment from its task, to which the number of its `group` is added.
        address: The gateway, as `HOST:PORT` or `unix:PATH`.
        agent: Makes one episode's agent. By default a `ToolAgent` if there are tools, and else a `ModelAgent`.
        count: How many episodes to play at once.
        episodes: Leave once this many have been scored, and those in hand have finished.
        token: The gateway's token. `HEADRACE_TOKEN` by default.
        patience: Seconds to wait for a gateway that is not there yet, or has gone.

    Raises:
        headrace.rpc.StatusError: The gateway refused the client, or stayed away.
        HeadraceError: Every episode fails.
    """
    if count < 1:
        raise InputError("count must be at least 1")
    played, leaving, metadata = Played(), asyncio.Event(), rpc.credentials(token)
    async with rpc.channel(address) as channel:
        run = await describe(channel, address, metadata, patience)
        if not run.HasField("chat"):
            raise InputError("the run trains a control policy: use headrace.client")
        limits: dict[str, Any] = {"max_turns": run.chat.max_turns, "step_timeout": run.chat.step_timeout}
        limits["system"] = run.chat.system or None

        async def play_one(episode: Episode) -> Ending:
            task = {"group": episode.group} | episode.task
            ending = await run_episode(environment, agent, task, episode.ask, **limits)
            played.steps += episode.turns
            if ending.status in SCORED:
                played.episodes += 1
                played.returns.append(ending.reward)
            if episodes is not None and played.episodes >= episodes:
                leaving.set()
            return ending

        with interrupting(run.chat.step_timeout / 2):
            watch = FailureWatch(play_one, run.chat.group_size)
            await Link(channel, metadata, patience).keep_playing(watch.play, count, leaving)
    return played


@dataclass(frozen=True)
class Session:
    """One episode. Give an OpenAI client its `base_url` and `api_key`, and end it with `reward` or `fail`."""

    task: Task
    group: int
    member: int
    base_url: str
    reward_url: str
    api_key: str

    def reward(self, reward: float, success: bool | None = None) -> None:
        self._report(reward=float(reward), success=None if success is None else bool(success))

    def fail(self, cause: str) -> None:
        """For a fault that is not the model's. The episode is counted under its cause, and is not scored."""
        self._report(error=cause)

    def _report(self, **outcome: Any) -> None:
        with suppress(ConnectionError):  # a session does not outlive its gateway
            _post(self.reward_url, outcome, self.api_key)


def sessions(url: str, *, token: str | None = None, patience: float = 60.0) -> Iterator[Session]:
    """One session after another from the endpoint at `url`, until the run ends.

    It waits `patience` seconds for an endpoint that is absent. If that has answered before, its run is then taken
    to have ended. For several episodes at once, call this in each of several threads or processes.
    """
    key = token or os.environ.get("HEADRACE_TOKEN") or "none"
    answered, deadline = False, time.monotonic() + patience
    while True:
        try:
            if (opened := _post(f"{url.rstrip('/')}/sessions", {}, key)) is None:
                return
        except ConnectionError as error:
            if time.monotonic() > deadline:
                if answered:
                    return
                raise HeadraceError(f"no endpoint answered at {url} within {patience:g} s: {error}") from None
            time.sleep(0.2)
        else:
            yield Session(**opened, api_key=key)
            answered, deadline = True, time.monotonic() + patience


def _post(url: str, body: dict[str, Any], key: str) -> Any:
    """None if the run has ended. Raises `ConnectionError` if it is worth another try."""
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    try:
        with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        if error.code == 410:
            return None
        refusal = ConnectionError if error.code in (429, 502, 503, 504) else HeadraceError
        raise refusal(f"status {error.code}: {error.read(2000).decode(errors='replace')}") from None
    except urllib.error.URLError as error:
        raise ConnectionError(str(error.reason)) from None
