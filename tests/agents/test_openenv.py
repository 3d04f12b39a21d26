import asyncio
import socket
from pathlib import Path

import pytest

from headrace import InputError
from headrace.chat import Reply

PYTHON = Path(__file__).parents[2] / ".venv-openenv/bin/python"


@pytest.fixture(scope="module")
def url(serve):
    if not PYTHON.exists():
        pytest.skip("`make test` sets up .venv-openenv")
    return serve(PYTHON, "openenv_server.py")


def read_it(chat):
    return chat[0]["content"].splitlines()[-1]


def test_an_episode(in_world, script, url):
    ask = script("no idea", "-1", read_it)

    async def work(world):
        return await world.play({"seed": 142}, ask)

    ending = in_world(work, env={"id": url.replace("http", "ws") + "/ws", "kwargs": {"reset": {"top": 100}}})
    assert (ending.status, ending.reward) == ("done", 1.0)
    first, invalid, wrong = (message["content"] for message in ask.messages[::2])
    assert first.endswith("It is 42.") and invalid.startswith("Error: number") and wrong == "No."


def test_the_servers_error_fails_the_episode(play, script, url):
    assert play(script("666"), env={"id": url}).cause == "OpenEnv server answered EXECUTION_ERROR"


def test_a_full_server_is_waited_for_beyond_the_step_timeout(in_world, script, url):
    async def work(world):
        playing, release = asyncio.Semaphore(0), asyncio.Event()

        async def hold(chat, tools):
            playing.release()
            await release.wait()
            return Reply(read_it(chat))

        holders = [asyncio.create_task(world.play({"seed": seed}, hold)) for seed in range(2)]
        for _ in holders:
            await playing.acquire()
        waiting = asyncio.gather(*(world.play({"seed": seed}, script(read_it)) for seed in range(4)))
        await asyncio.sleep(2.2)
        holders[0].cancel()
        endings = await waiting
        release.set()
        return [*endings, await holders[1]]

    assert [ending.reward for ending in in_world(work, env={"id": url, "step_timeout": 2})] == [1.0] * 5


def test_refusals(in_world, url):
    with pytest.raises(InputError, match=r"env\.kwargs\.action_key: .* only number"):
        in_world(None, env={"id": url, "kwargs": {"action_key": "text"}})
    with socket.socket() as deaf, pytest.raises(InputError, match=r"env\.id: no OpenEnv server"):
        deaf.bind(("127.0.0.1", 0))
        in_world(None, env={"id": f"http://127.0.0.1:{deaf.getsockname()[1]}", "step_timeout": 2})
