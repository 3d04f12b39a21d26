"""Running the real programs from tests."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import grpc

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT / "examples")])}
HEADRACE = [sys.executable, "-m", "headrace"]


def headrace(*arguments, env=None, **options):
    command = [*HEADRACE, *map(str, arguments)]
    return subprocess.run(command, env=ENVIRONMENT | (env or {}), capture_output=True, text=True, **options)


def until(condition, seconds=90):
    """Waits for the condition to give something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def summary(run_dir):
    return json.loads((run_dir / "summary.json").read_text())


def rows(run_dir):
    path = run_dir / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def assert_balanced(ledger):
    assert ledger["produced"] == ledger["trained"] + ledger["pending"] + sum(ledger["dropped"].values())


class Processes:
    """Starts `headrace` commands, and kills whichever are left at the end."""

    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, *arguments, env=None, **options):
        log = self.folder / f"{len(self.started)}.log"
        with log.open("w") as file:
            command = [*HEADRACE, *map(str, arguments)]
            process = subprocess.Popen(command, env=ENVIRONMENT | (env or {}), stdout=file, stderr=file, **options)
        process.log = log
        self.started.append(process)
        return process

    def address(self, name):
        return f"unix:{self.folder / name}"

    def channel(self, name):
        options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
        channel = grpc.insecure_channel(self.address(name), options)
        grpc.channel_ready_future(channel).result(60)
        return channel

    def serve(self, name, *arguments, env=None, **peers):
        """`name` is a service and maybe a number. Each of `peers` lists the names of a tier's replicas."""
        targets = [
            word
            for tier, names in peers.items()
            for word in (f"--{tier}", "unix:" + ",".join(str(self.folder / peer) for peer in names.split()))
        ]
        return self.start("serve", name.rstrip("12"), *arguments, "--listen", self.address(name), *targets, env=env)

    def kill(self):
        for process in self.started:
            process.kill()
            process.wait()
            print(f"--- {process.args[3:]}\n{process.log.read_text()}")
