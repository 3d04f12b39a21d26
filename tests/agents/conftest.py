import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import until

from headrace.agent_config import AgentConfig
from headrace.agents.world import open_world
from headrace.chat import Reply, ToolCall
from headrace.launcher import conda


class Script:
    """A model whose replies are, in turn: text, `(tool, arguments)`, a list of those, or a function of the chat."""

    def __init__(self, *replies):
        self.replies, self.messages, self.tools = list(replies), [], []

    async def __call__(self, messages, tools):
        self.messages, self.tools = messages, tools
        reply = self.replies.pop(0)
        reply = reply(messages) if callable(reply) else reply
        if isinstance(reply, str):
            return Reply(reply)
        calls = reply if isinstance(reply, list) else [reply]
        return Reply("", tuple(_call(number, call) for number, call in enumerate(calls)))

    @property
    def results(self):
        return [message["content"] for message in self.messages if message["role"] == "tool"]


def _call(number, call):
    if isinstance(call, ToolCall):
        return call
    name, arguments = call
    return ToolCall(str(number), name, arguments if isinstance(arguments, str) else json.dumps(arguments))


@pytest.fixture
def script():
    return Script


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    examples = Path(__file__).parents[2] / "examples"
    for folder in Path(__file__).parent, examples, examples / "repair":
        monkeypatch.syspath_prepend(folder)


@pytest.fixture
def in_world():
    """Runs `work(world)` in the world of these sections."""

    def run(work, **sections):
        if "id" not in sections.get("env", {}):
            sections.setdefault("tasks", {"source": "toy_agents:sums"})

        async def main():
            async with open_world(AgentConfig.model_validate(sections)) as world:
                return await work(world)

        return asyncio.run(main())

    return run


@pytest.fixture
def play(in_world):
    def run(ask, number=0, **sections):
        async def work(world):
            return await world.play(await world.task(number), ask)

        return in_world(work, **sections)

    return run


@pytest.fixture
def bwrap(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("the sandbox needs Linux")
    if not shutil.which("bwrap"):
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{conda.programs('bubblewrap', '0.11.1')}")


@pytest.fixture(scope="module")
def serve():
    """Starts a script of this folder, which takes a port as its first argument, and gives its URL."""
    servers = []

    def start(python, name, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        servers.append(subprocess.Popen([python, Path(__file__).with_name(name), str(port), *arguments]))

        def listening():
            assert servers[-1].poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        until(listening)
        return f"http://127.0.0.1:{port}"

    yield start
    for server in servers:
        server.kill()
        server.wait()
