"""Environments that call in from outside."""

import queue
import shutil
import subprocess
import sys

import grpc
import gymnasium as gym
import numpy as np
import psutil
import pytest
from harness import ROOT, assert_balanced, summary, until

from headrace import codec
from headrace.client import play
from headrace.rpc import StatusError
from headrace.spaces import Spaces
from headrace.step import Step
from headrace.v1 import play_pb2 as pb
from headrace.v1.play_pb2_grpc import PlayServiceStub

TOKEN = "open-sesame"
CARTPOLE = gym.make("CartPole-v1")
NODE = ROOT / "examples" / "node"


def outside_run(processes, run, preset, *flags, **options):
    launcher = processes.start("train", preset, "--env.count", 0, "--run-dir", run, *flags, **options)
    return launcher, until(lambda: (run / "gateway").exists() and (run / "gateway").read_text().strip())


def test_the_python_example_trains_a_run_by_itself_without_jax(processes, tmp_path):
    launcher, address = outside_run(processes, tmp_path, "cartpole", "--stop.mean_return", 200)
    command = [sys.executable, "-X", "importtime", ROOT / "examples" / "outside_environment.py", address]
    client = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"jax", "pydantic", "redis"} & set(client.stderr.split())
    assert launcher.wait(60) == 0
    assert summary(tmp_path)["mean_return"] >= 200
    assert summary(tmp_path)["episodes"] <= int(client.stdout.split()[0])


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("node") or not (NODE / "node_modules").exists(), reason="needs Node.js, and npm ci"
)
def test_the_javascript_example_sets_the_spaces_and_trains_a_run(processes, tmp_path):
    launcher, address = outside_run(processes, tmp_path, "ppo", "--stop.mean_return", 0.99, "--stop.updates", 100)
    client = subprocess.run(["node", NODE / "corridor.js", address], capture_output=True, text=True)
    assert (client.returncode, client.stdout, client.stderr) == (0, "the run is over\n", "")
    assert launcher.wait(60) == 0
    assert (summary(tmp_path)["stop_reason"], summary(tmp_path)["success_rate"]) == ("mean_return", 1)


@pytest.mark.slow
def test_a_client_wider_than_a_batch_is_split_and_all_that_it_played_is_stored(processes, tmp_path):
    launcher, address = outside_run(processes, tmp_path, "cartpole", "--stop.seconds", 600)
    played = play("CartPole-v1", address, count=75, steps=20_000)
    launcher.terminate()
    launcher.wait(60)
    ledger = summary(tmp_path)["ledger"]
    assert_balanced(ledger)
    assert "abandoned" not in ledger["dropped"]
    assert 32 * (ledger["produced"] - ledger["pending"]) <= played.steps <= 32 * ledger["produced"]


@pytest.mark.slow
def test_a_run_that_starts_from_anothers_weights_takes_its_spaces_too(processes, tmp_path):
    _, address = outside_run(
        processes, tmp_path, "ppo", "--init_from", ROOT / "tests/stored/format-1", "--network.hidden", 16
    )
    with pytest.raises(StatusError, match="wrong spaces"):
        play("Pendulum-v1", address)
    assert play("CartPole-v1", address, steps=1).steps == 64


@pytest.fixture(scope="module")
def guarded(shared_processes):
    """The address of a run that has CartPole's spaces, a token, and little patience."""
    flags = "--stop.seconds", 900, "--env.step_timeout", 3
    run = shared_processes.folder / "run"
    launcher, address = outside_run(shared_processes, run, "cartpole", *flags, env={"HEADRACE_TOKEN": TOKEN})
    yield address
    assert launcher.poll() is None
    listening = [c for child in psutil.Process(launcher.pid).children() for c in child.net_connections("inet")]
    assert {connection.laddr.ip.removeprefix("::ffff:") for connection in listening} == {"127.0.0.1"}
    assert "Traceback" not in "".join(log.read_text() for log in (run / "logs").iterdir())


def test_one_environment_plays_whole_segments_and_leaves(guarded):
    assert play(CARTPOLE, guarded, token=TOKEN, steps=40).steps == 64


@pytest.mark.parametrize(
    ("env", "token", "code", "message"),
    [
        ("CartPole-v1", "wrong", "UNAUTHENTICATED", "token"),
        ("CartPole-v1", None, "UNAUTHENTICATED", "token"),
        ("Pendulum-v1", TOKEN, "INVALID_ARGUMENT", r"wrong spaces: the run's obs .* \(4,\) .* \(3,\)"),
    ],
)
def test_the_client_says_why_it_was_refused(guarded, env, token, code, message):
    with pytest.raises(StatusError, match=message) as caught:
        play(env, guarded, token=token)
    assert caught.value.code.name == code


def test_the_client_gives_up_on_a_gateway_that_never_comes(processes):
    with pytest.raises(StatusError, match="no gateway"):
        play("CartPole-v1", processes.address("nobody"), patience=0.2)


def opening(slots=2, observation=None):
    message = pb.Open(spaces=Spaces(CARTPOLE.observation_space, CARTPOLE.action_space).to_proto(), slots=slots)
    codec.write(message.observation["obs"], np.zeros((slots, 4)) if observation is None else observation)
    return pb.PlayRequest(open=message)


def stepping(observation=None, reward=(1.0, 1.0), **fields):
    request = Step({"obs": np.zeros((2, 4)) if observation is None else observation}, np.array(reward)).to_request()
    request.step.MergeFrom(pb.Step(**fields))
    return request


@pytest.mark.parametrize(
    ("requests", "code", "message"),
    [
        ([stepping()], "INVALID_ARGUMENT", "with open set"),
        ([opening(0)], "INVALID_ARGUMENT", "at least one slot"),
        ([opening(33)], "INVALID_ARGUMENT", "may have 32 slots"),
        ([opening(2**32 - 1, np.zeros((2, 4)))], "INVALID_ARGUMENT", "obs has shape"),
        ([pb.PlayRequest(open=pb.Open(slots=1))], "INVALID_ARGUMENT", "space is missing"),
        ([opening(), opening()], "INVALID_ARGUMENT", "with step set"),
        ([opening(), stepping(np.zeros((2, 5)))], "INVALID_ARGUMENT", "obs has shape"),
        ([opening(), stepping(np.full((2, 4), np.nan))], "INVALID_ARGUMENT", "obs is not finite"),
        ([opening(), stepping(reward=(1.0, np.inf))], "INVALID_ARGUMENT", "reward is not finite"),
        ([opening(), stepping(ended=[2], terminated=[True])], "INVALID_ARGUMENT", "below 2"),
        ([opening(), stepping(ended=[0], terminated=[True])], "INVALID_ARGUMENT", "final_observation"),
        ([opening(), stepping(ended=[0])], "INVALID_ARGUMENT", "one entry for each"),
        ([opening()], "DEADLINE_EXCEEDED", "env.step_timeout"),
        ([lambda: opening(2, np.zeros(2**26 + 1, np.uint8))], "RESOURCE_EXHAUSTED", "larger than max"),
    ],
)
def test_a_bad_stream_gets_a_status_that_names_its_fault(guarded, requests, code, message):
    outbox, requests = queue.SimpleQueue(), iter(requests)
    outbox.put(first() if callable(first := next(requests)) else first)
    with grpc.insecure_channel(guarded) as channel, pytest.raises(grpc.RpcError) as caught:
        metadata = [("authorization", f"Bearer {TOKEN}")]
        for _ in PlayServiceStub(channel).Play(
            iter(outbox.get, None), metadata=metadata, wait_for_ready=True, timeout=60
        ):
            if request := next(requests, None):
                outbox.put(request)
    outbox.put(None)
    assert caught.value.code().name == code
    assert message in caught.value.details()
