import asyncio
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from headrace import InputError

STDIO = "mcp:" + shlex.join([sys.executable, str(Path(__file__).with_name("mcp_server.py"))])


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_results_and_errors_reach_the_model(play, script, serve, transport):
    server = STDIO if transport == "stdio" else serve(sys.executable, "mcp_server.py") + "/mcp"
    wrong = [("add", {"left": "x"}), ("add", "[]"), ("add", '{"left": "\\ud800"}'), ("refuse", {})]
    ask = script([("add", {"left": 2, "right": 3}), *wrong], "5")
    assert play(ask, env={"tools": server}).status == "done"
    assert ask.tools[0]["function"]["description"] == "Adds two numbers."
    assert ask.results[0] == "5" and "not today" in ask.results[-1]
    assert all(result.startswith("Error:") for result in ask.results[1:])


def test_episodes_share_a_server_which_is_restarted_if_it_dies(in_world, script):
    async def work(world):
        task = await world.task(0)

        async def pids():
            asks = [script(("pid", {}), "") for _ in range(4)]
            await asyncio.gather(*(world.play(task, ask) for ask in asks))
            return {int(ask.results[0]) for ask in asks}

        before = await pids()
        assert (await world.play(task, script(("crash", {})))).cause == "tool crash raised ConnectionClosedError"
        return before, await pids()

    (before,), (after,) = in_world(work, env={"tools": STDIO})
    assert before != after and not psutil.pid_exists(after)


@pytest.mark.parametrize("server", ["mcp:", "mcp:no-such-program", "mcp:true", "mcp:'"])
def test_a_server_that_will_not_start_is_refused(in_world, server):
    with pytest.raises(InputError, match=r"env\.tools: cannot use the MCP server"):
        in_world(None, env={"tools": server})
