"""Episodes/s of one turn each, with a tiny model, through each way that an environment can join a run."""

import argparse
import asyncio
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import aiohttp
import runs

from headrace import agent_client
from headrace.demos.slow_tools import SlowTools

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=25, help="of each run")
args = parser.parse_args()
AT_ONCE = 256
FLAGS = {"stop.seconds": args.seconds, "algorithm.groups": 32, "algorithm.learning_rate": 1e-9}


def through_play(run_dir: Path) -> None:
    agent_client.play(lambda task: SlowTools(task, 1, 0), (run_dir / "gateway").read_text().strip(), count=AT_ONCE)


def through_http(run_dir: Path) -> None:
    """Three requests an episode, with a light client: `openai`'s own would be the limit."""
    url, asked = (run_dir / "endpoint").read_text().strip(), {"messages": [{"role": "user", "content": "say a"}]}

    async def harness(http: aiohttp.ClientSession) -> None:
        async def post(url: str, body: dict[str, object]) -> dict:
            async with http.post(url, json=body, raise_for_status=True) as response:
                return await response.json()

        with suppress(aiohttp.ClientError):  # the run has ended
            while True:
                session = await post(f"{url}/sessions", {})
                reply = await post(f"{session['base_url']}/chat/completions", asked)
                await post(session["reward_url"], {"reward": reply["choices"][0]["message"]["content"].count("a")})

    async def main() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            await asyncio.gather(*(harness(http) for _ in range(AT_ONCE)))

    time.sleep(3)
    asyncio.run(main())


def outside(client: Callable[[Path], None]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder) / "run"
        with subprocess.Popen(runs.command("slow-tools", run_dir, FLAGS | {"env.count": 0}), env=runs.ENVIRONMENT):
            while not (run_dir / "endpoint").exists():
                time.sleep(0.1)
            client(run_dir)
        return json.loads((run_dir / "summary.json").read_text())["episodes_per_second"]


hosted = {"env.count": AT_ONCE, "env.kwargs.turns": 1, "env.kwargs.mean_seconds": 0}
print(f"hosted: {runs.headrace('slow-tools', FLAGS | hosted)['episodes_per_second']:,.0f}", flush=True)
print(f"agent_client.play: {outside(through_play):,.0f}", flush=True)
print(f"the endpoint: {outside(through_http):,.0f}")
