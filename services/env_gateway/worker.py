"""A process that hosts a share of a gateway's slots.

It plays to the collectors directly, so the gateway is no bottleneck. Its standard input is a socket:
its orders come in as a line of JSON, its error goes back as text, and it dies when the gateway does.
"""

import asyncio
import dataclasses
import json
import os
import socket
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from headrace import configure, plugins, rpc, serving
from headrace.agent_config import AgentConfig
from headrace.config import Config
from headrace.configure import RunConfig
from headrace.errors import HeadraceError, exit_now, one_line
from headrace.services.env_gateway.guard import Watchdog
from headrace.services.env_gateway.hosting import host
from headrace.services.env_gateway.layout import Share
from headrace.waiting import first

_CLOSE_SECONDS = 2.0


async def supervise(config: RunConfig, share: Share, collector: str, leaving: asyncio.Event) -> None:
    """`host`, in a process of its own."""
    ours, theirs = socket.socketpair()
    command, imports = plugins.child_python(__name__)
    with theirs:
        process = await asyncio.create_subprocess_exec(*command, stdin=theirs.fileno(), env=os.environ | imports)
    reader, writer = await asyncio.open_connection(sock=ours)

    async def pass_on_leaving() -> None:
        await leaving.wait()
        with suppress(ProcessLookupError):
            process.terminate()
        await asyncio.Future()

    try:
        orders = {"config": config.model_dump_json(), "share": dataclasses.asdict(share), "collector": collector}
        writer.write(json.dumps(orders).encode() + b"\n")
        status = await first(process.wait(), pass_on_leaving())
        await first(leaving.wait(), asyncio.sleep(0.1))  # a signal to the whole group may reach it before us
        if not leaving.is_set():
            said = b""
            with suppress(OSError, TimeoutError):
                said = await asyncio.wait_for(reader.readline(), 1)
            raise HeadraceError(said.decode().strip() or f"an environment's process exited with status {status}")
    finally:
        writer.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _CLOSE_SECONDS + 1)
        with suppress(ProcessLookupError):
            process.kill()


def main() -> None:
    orders = json.loads(sys.stdin.readline())
    config, share = configure.from_json(orders["config"]), Share(**orders["share"])
    if share.evaluation:
        os.nice(10)

    def die(message: str) -> NoReturn:
        with suppress(OSError):
            os.write(0, message.encode() + b"\n")
        os._exit(1)

    async def work(leaving: asyncio.Event) -> None:
        loop, dismissed = asyncio.get_running_loop(), asyncio.Event()

        def follow_gateway() -> None:
            with suppress(OSError):
                os.read(0, 1)
            threading.Timer(_CLOSE_SECONDS, os._exit, [0]).start()  # in case an environment holds the loop
            loop.call_soon_threadsafe(dismissed.set)

        threading.Thread(target=follow_gateway, daemon=True).start()
        async with rpc.channel(orders["collector"]) as collector:
            if isinstance(config, AgentConfig):
                from headrace.agents.world import open_world
                from headrace.services.env_gateway import agent_hosting

                async with open_world(config) as world:
                    await first(agent_hosting.host(world, share, collector, leaving), dismissed.wait())
            else:
                assert isinstance(config, Config)
                await first(host(config, share, collector, leaving, Watchdog(die)), dismissed.wait())

    try:
        serving.run(work)
    except HeadraceError as error:
        die(one_line(error))
    exit_now(0)


if __name__ == "__main__":
    main()
