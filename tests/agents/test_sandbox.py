import asyncio
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import until

from headrace import InputError
from headrace.agents.boxes import Limits
from headrace.agents.sandbox import Sandbox

pytestmark = pytest.mark.usefixtures("bwrap")


def shell(*commands, **limits):
    async def main():
        sandbox = Sandbox(Limits(**limits))
        try:
            return [await sandbox.shell(command) for command in commands]
        finally:
            await sandbox.close()

    return asyncio.run(main())


def gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(lambda: all(map(ended, processes)))


def test_the_workspace_lasts_for_one_episode(in_world, script):
    first = script(("shell", {"command": "echo 6 > n"}), ("python", {"code": "print(int(open('n').read()) * 7)"}), "")
    second = script([("shell", {"command": "ls; exit 3"}), ("shell", {"command": "\0"})], "")

    async def work(world):
        for ask in first, second:
            await world.play(await world.task(0), ask)

    in_world(work, env={"tools": "sandbox"})
    assert first.results == ["[no output]", "42"]
    assert second.results[0] == "[exit status 3]" and "cannot run" in second.results[1]


def test_the_host_is_out_of_sight(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "hidden")
    (tmp_path / "file").write_text("hidden")
    with socket.create_server(("127.0.0.1", 0)) as server:
        variables, *refused = shell(
            "env",
            f"cat {tmp_path}/file",
            f"cat {__file__}",
            f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}",
            "unshare --user true",
            f"test -w {Path(sys.executable).parent} -o -w /usr -o -w / -o -w /dev",
        )
    assert "hidden" not in variables
    assert all("[exit status" in result for result in refused), refused


@pytest.mark.parametrize(
    ("command", "limits", "said"),
    [
        ("echo so far; sleep 99", {"seconds": 0.5}, "so far\n[stopped at the time limit]"),
        ("yes", {"output_bytes": 1000}, "output limit"),
        ("python -c 'bytearray(2**28)'", {"memory_bytes": 2**26}, "MemoryError"),
        (
            "for i in 1 2 3; do python -c 'import time; b = b\"x\" * 2**25; time.sleep(99)' & done; wait",
            {"memory_bytes": 2**26},
            "memory limit",
        ),
        ("for i in $(seq 12); do sleep 99 & done; wait", {"processes": 8}, "process limit"),
        ("for f in a b c; do head -c 500000 /dev/zero > $f; done", {"disk_bytes": 2**20}, "No space left"),
    ],
)
def test_a_limit_is_reported_and_the_sandbox_goes_on(command, limits, said):
    result, after = shell(command, "echo fine", **limits)
    assert said in result and after == "fine"


def test_no_process_outlives_its_command():
    assert shell("sleep 99 & kill -INT 1; kill -KILL 1", "cat /proc/[0-9]*/comm | grep -c sleep")[1].startswith("0")


def test_hung_calls_of_one_reply_do_not_time_the_episode_out(play, script):
    ask = script([("shell", {"command": "sleep 99"})] * 4, "")
    assert play(ask, env={"tools": "sandbox", "step_timeout": 2}).status == "done"
    assert all("time limit" in result for result in ask.results)


def test_cancelling_leaves_nothing(in_world, script, tmp_path):
    (tmp_path / "file").touch()
    mess = f"ln -s {tmp_path} link; mkdir -p $(printf 'd/%.0s' $(seq 1500)); chmod 000 d .; sleep 99"

    async def work(world):
        others = set(psutil.Process().children(recursive=True))
        episode = asyncio.create_task(world.play(await world.task(0), script(("shell", {"command": mess}))))
        while len(started := set(psutil.Process().children(recursive=True)) - others) < 3:
            await asyncio.sleep(0.05)
        episode.cancel()
        await asyncio.wait([episode])
        return started

    gone(in_world(work, env={"tools": "sandbox"}))
    assert (tmp_path / "file").exists()


def test_it_dies_with_a_killed_parent():
    code = "import asyncio; from headrace.agents.sandbox import Sandbox; asyncio.run(Sandbox().shell('sleep 999'))"
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        try:
            until(lambda: len(psutil.Process(parent.pid).children(recursive=True)) >= 3)
            started = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    gone(started)


@pytest.mark.parametrize("env", [{"tools": "sandbox"}, {"id": "repair:Repair"}])
@pytest.mark.parametrize("broken", [False, True])
def test_without_a_working_bwrap_it_refuses(in_world, monkeypatch, tmp_path, env, broken):
    monkeypatch.setenv("PATH", str(tmp_path))
    if broken:
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2\n")
        (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(InputError, match="no sandbox.*" + ("no namespaces" if broken else "on PATH")):
        in_world(None, env=env)


@pytest.mark.parametrize("plan", ["fix", "edit the tests", "exit early", "nothing"])
def test_only_a_real_repair_scores(play, script, plan):
    import repair

    code = {
        "fix": f"open('stats.py', 'w').write({repair.SOURCE!r})",
        "edit the tests": "open('test_stats.py', 'w').write('print(\"passed\")')",
        "exit early": "open('stats.py', 'w').write('print(\"passed\"); raise SystemExit')",
        "nothing": "",
    }[plan]
    ask = script(("python", {"code": code}), ("shell", {"command": "python test_stats.py"}), "done")
    ending = play(ask, env={"id": "repair:Repair"})
    assert (ask.results[1] == "passed") == (plan != "nothing")
    assert (ending.status, ending.success) == ("done", plan == "fix")


def test_every_bug_fails_a_test_that_the_agent_sees():
    import repair

    for bug in repair.BUGS:
        stats = type(sys)("stats")
        exec(repair.SOURCE.replace(*bug), vars(stats))
        shown = repair.Repair({"seed": 0}).shown[: len(repair.FUNCTIONS)]
        assert any(eval(call, {"stats": stats}) != wanted for call, wanted in shown)
