"""Whole real-time runs, and serving what they learned."""

import json
import os
import pty
import socket
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from harness import ENVIRONMENT, ROOT, assert_balanced, headrace, rows, summary, until
from toy_realtime import Slider

import headrace as api
from headrace import checkpoints, gantry, realtime, rpc
from headrace.chunks.archive import Archive
from headrace.launcher import redis_server
from headrace.lerobot import Dataset
from headrace.v1 import robot_pb2 as pb
from headrace.v1.robot_pb2_grpc import RobotServiceStub

pytestmark = pytest.mark.slow
VIRTUAL, TOKEN = realtime.Clock(virtual=True), "sesame"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def archived(run):
    return list(Archive(run / "episodes"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("cap")
    done = headrace("train", "cap", "--run-dir", run, "--algorithm.max_staleness", 0, "--stop.episodes", 220)
    assert done.returncode == 0, done.stderr
    return run


@pytest.fixture(scope="module")
def deployed(trained, shared_processes):
    port, address = free_port(), shared_processes.address("policy")
    shared_processes.start(
        "deploy", trained, "--listen", address, "--openpi", f"127.0.0.1:{port}", env={"HEADRACE_TOKEN": TOKEN}
    )
    shared_processes.channel("policy").close()
    return address, port


def test_cap_learns(trained):
    base = json.loads(headrace("eval", trained, "--base", "--episodes", 100, "--json").stdout)
    learned, result = api.evaluate(trained, episodes=100), summary(trained)
    assert 0.05 <= base["success_rate"] <= 0.45
    assert learned["success_rate"] >= 0.8
    assert learned["measures"]["rms_jerk"] < base["measures"]["rms_jerk"]
    assert (result["stop_reason"], result["episodes"], result["env_steps"]) == ("episodes", 220, 220 * 54)
    assert (result["deadlines"], result["missed_deadlines"], result["compilations_after_warm_up"]) == (220 * 8, 0, 0)
    assert result["ledger"]["dropped"] == {}
    assert len(archived(trained)) == result["ledger"]["produced"]


def test_episodes_export_as_a_dataset_that_can_be_cloned_and_improved_again(trained, tmp_path):
    dataset, recordings = Dataset(api.export(trained)), archived(trained)
    first = next(dataset.episodes())
    assert (len(dataset), dataset.fps, first.actions.shape) == (len(recordings), 30, (54, 3))
    np.testing.assert_allclose(first.observations["time"][:, 0], np.arange(54) / 30, atol=1e-6)
    assert first.extras["next.success"][-1] == recordings[0].success
    done = headrace("clone", trained / "export", tmp_path / "base", "--steps", 600, "--observations", "time", "goal")
    assert max(map(float, done.stdout.rpartition(":")[2].split(","))) < 0.004  # the actions span 0.08
    refused = headrace(
        "train", "cap", "--base.id", tmp_path / "base", "--timing.window", 17, "--run-dir", tmp_path / "run"
    )
    assert (refused.returncode, (tmp_path / "run").exists()) == (2, False)
    assert "a chunk of shape (32, 3), but at least (34, 3)" in refused.stderr


def test_a_run_cannot_resume_with_another_window_or_base(trained):
    for flag, value in ("--timing.window", 5), ("--base.id", "headrace:seam"):
        done = headrace("train", "--resume", "--run-dir", trained, flag, value)
        assert (done.returncode, f"{flag[2:]} is" in done.stderr) == (2, True)


def test_a_deployed_policy_serves_our_client(deployed):
    class Counting(gantry.Cap):
        wins = 0

        def stop(self):
            self.wins += self.succeeded()

    played = realtime.play(robot := Counting(), deployed[0], episodes=30, token=TOKEN, clock=VIRTUAL, seed=1)
    assert (played.episodes, played.missed_deadlines, played.spooled, robot.wins >= 22) == (30, 0, 0, True)
    for other, token, message in (robot, "wrong", "token is missing"), (Slider(), TOKEN, "wrong spaces"):
        with pytest.raises(rpc.StatusError, match=message):
            realtime.play(other, deployed[0], token=token)


def test_a_deployed_policy_serves_the_stock_openpi_client(deployed):
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{deployed[1]}/healthz"
    ) as reply:
        assert reply.status == 200
    with pytest.raises(Exception, match="401"):
        WebsocketClientPolicy("127.0.0.1", deployed[1])
    client, robot, wins = WebsocketClientPolicy("127.0.0.1", deployed[1], api_key=TOKEN), gantry.Cap(), 0
    for seed in range(30):
        robot.reset(seed)
        for _ in range(9):
            for action in client.infer(robot.observe() | {"prompt": "cap it"})["actions"][
                : client.get_server_metadata()["window"]
            ]:
                wins += robot.act(action).reward
    assert wins >= 22
    with pytest.raises(RuntimeError, match="the observation needs 'goal'"):
        client.infer({"time": np.zeros(1), "position": np.zeros(3)})


def test_an_openpi_server_is_a_base_and_late_chunks_leave_no_frame_without_an_action(deployed, tmp_path):
    flags = "--base.id", f"ws://127.0.0.1:{deployed[1]}", "--timing.late_share", 0.2, "--stop.episodes", 20
    done = headrace("train", "cap", *flags, "--run-dir", tmp_path, env={"OPENPI_API_KEY": TOKEN})
    assert done.returncode == 0, done.stderr
    result = summary(tmp_path)
    assert 0.08 < result["missed_deadlines"] / result["deadlines"] < 0.35
    windows = [window for episode in archived(tmp_path) for window in episode.windows[1:-1]]
    assert result["env_steps"] == 20 * 54
    assert all((pb.SOURCE_POLICY in window.sources) != window.missed and len(window.sources) == 6 for window in windows)


def test_a_camera_reaches_the_residual_and_the_video(tmp_path):
    quick = {"warm_up_episodes": 4, "warm_up_steps": 20, "sample_size": 8}
    result = api.train("cap-camera", algorithm=quick, stop={"episodes": 6}, run_dir=tmp_path, quiet=True).summary
    assert (result["skipped_updates"], result["compilations_after_warm_up"]) == (0, 0)
    state = checkpoints.load_state(checkpoints.latest(tmp_path / "checkpoints"))
    assert np.abs(state["actor/params/network/encoders.0.layers.0.bias"]).max() > 0  # it starts at 0
    first, seen = next(Dataset(api.export(tmp_path)).episodes()), archived(tmp_path)[0].windows[0].observation["camera"]
    assert np.abs(first.observations["camera"][-1].ravel() - np.frombuffer(seen.data, np.uint8).astype(int)).mean() < 6


def test_the_keyboard_example_steers_and_marks(processes, tmp_path):
    run, port, (terminal, its_end) = tmp_path / "run", free_port(), pty.openpty()
    launcher = processes.start(
        "train", "cap", "--env.count", 0, "--local.port", port, "--stop.episodes", 1, "--run-dir", run
    )
    command = [sys.executable, ROOT / "examples" / "keyboard_robot.py", f"127.0.0.1:{port}"]
    with subprocess.Popen(
        command, stdin=its_end, stdout=subprocess.PIPE, env=ENVIRONMENT | {"XDG_STATE_HOME": str(tmp_path)}
    ) as robot:

        def press(key):
            os.write(terminal, key)
            return threading.Event().wait(0.05)

        until(lambda: press(b"d") or list(tmp_path.rglob("*.spool1")))
        until(lambda: press(b"x") or rows(run) or archived(run))
        until(lambda: press(b"") or launcher.poll() is not None)
        assert (launcher.returncode, robot.wait(30)) == (0, 0)
    first = archived(run)[0]
    assert (pb.SOURCE_HUMAN in first.windows[0].sources, first.mark) == (True, pb.MARK_DISCARD)
    assert summary(run)["discarded_episodes"] >= 1


@pytest.mark.timeout(300)
def test_a_robot_outlasts_the_learner_redis_and_the_gateway_and_loses_nothing(processes, tmp_path):
    run, store, spool = tmp_path / "run", processes.folder / "redis", tmp_path / "spool"
    settings = {
        "base.id": "toy_realtime:with_token",
        "base.prompt": "go",
        "timing.rate_hz": 60,
        "timing.episode_seconds": 0.6,
    }
    settings |= {"algorithm.warm_up_episodes": 1, "algorithm.warm_up_steps": 20}
    flags = [word for key, value in settings.items() for word in (f"--{key}", value)]

    def start(name):
        if name == "redis":
            server = subprocess.Popen(redis_server.command(store, processes.folder, True), stdout=subprocess.DEVNULL)
            server.log = Path(os.devnull)
            processes.started.append(server)
            return server
        own = ["smoothrl", "--run-dir", run, "--resume", *flags] if name == "learner" else []
        peers = {
            "gateway": ["buffer", "collector"],
            "collector": ["buffer", "learner"],
            "learner": ["buffer"],
            "buffer": [],
        }
        return processes.serve(
            name, *own, env={"HEADRACE_REDIS_URL": f"unix://{store}"}, **{peer: peer for peer in peers[name]}
        )

    def kill(*names):
        for name in names:
            running[name].kill()
            running[name].wait()

    class Watched(Slider):
        def act(self, action):
            if len(self.issued) == 8 and doomed:
                kill(*doomed)
                doomed.clear()
            return super().act(action)

        def stop(self):
            episodes.append(np.array(self.issued)[:, 0])

    def moves():
        """Whether a new episode follows the base to its end."""
        seen = len(episodes) + 1
        until(lambda: playing.done() or any(episode[-1] > 25 for episode in episodes[seen:]), 30)
        return not playing.done() or not playing.result()

    running = {name: start(name) for name in ("redis", "buffer", "learner", "collector", "gateway")}
    episodes, doomed, leaving = [], [], threading.Event()
    with ThreadPoolExecutor(1) as thread:
        options = {"spool": spool, "leaving": leaving, "patience": 120}
        playing = thread.submit(realtime.play, Watched(rate_hz=60), processes.address("gateway"), **options)
        try:
            until(lambda: playing.done() or len(archived(run)) >= 2)
            kill("learner")
            assert moves()
            kill("redis")
            assert moves()
            assert list(spool.iterdir())

            doomed.append("gateway")
            until(lambda: not doomed)
            running |= {name: start(name) for name in ("redis", "learner", "gateway")}
            assert moves()
            leaving.set()
            played = playing.result()
        finally:
            leaving.set()
    with grpc.insecure_channel(processes.address("gateway")) as channel, pytest.raises(grpc.RpcError, match="cut off"):
        RobotServiceStub(channel).Store(iter([pb.StoreRequest(piece=archived(run)[0])]))
    later = realtime.play(Slider(rate_hz=60), processes.address("gateway"), episodes=0, spool=spool)
    assert (later.spooled, list(spool.iterdir()), played.episodes) == (0, [], len(episodes))
    until(lambda: len(archived(run)) == len(episodes))
    running["learner"].terminate()
    assert running["learner"].wait(30) == 0
    stored = [
        np.concatenate([np.frombuffer(w.issued.data)[::2][: len(w.sources)] for w in e.windows]) for e in archived(run)
    ]
    assert [episode.tolist() for episode in stored] == [episode.tolist() for episode in episodes]
    assert summary(run)["ledger"]["dropped"] == {}
    assert_balanced(summary(run)["ledger"])


def test_a_robot_that_loses_its_policy_holds_and_then_stops(trained, processes):
    class Watched(gantry.Cap):
        frames = 10**6

        def script(self, faulty):
            return np.array([[0, 0, 0.04]])

        def act(self, action):
            issued.append(action)
            if len(issued) == 8:
                server.kill()
            return super().act(action)

        def stop(self):
            issued.append(None)

    server, issued = processes.start("deploy", trained, "--listen", processes.address("policy")), []
    processes.channel("policy").close()
    with pytest.raises(rpc.StatusError, match="no gateway with a policy answered"):
        realtime.play(Watched(), processes.address("policy"), patience=2)
    assert issued.pop() is None
    assert 36 <= len(issued) <= 60
    assert (np.array(issued[-30:]) == issued[-1]).all()
