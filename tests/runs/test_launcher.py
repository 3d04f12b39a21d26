"""How a local run starts, stops and fails."""

import os
import pty
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from harness import ENVIRONMENT, HEADRACE, assert_balanced, headrace, rows, summary, until

from headrace import checkpoints
from headrace.run_dir import RunDir

ENDLESS = "train", "cartpole", "--stop.seconds", 600


def training(processes, run, *flags, **options):
    """A launcher that has made updates, and all its descendants."""
    seen = len(rows(run))
    launcher = processes.start(*ENDLESS, "--run-dir", run, *flags, **options)
    until(lambda: len(rows(run)) > seen + 1 or launcher.poll() is not None)
    return launcher, psutil.Process(launcher.pid).children(recursive=True)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_one_line(done, message, status=2):
    assert done.returncode == status
    (line,) = done.stderr.splitlines()
    assert line.startswith("headrace: ")
    assert message in line


def test_ctrl_c_saves_a_checkpoint(processes, tmp_path):
    launcher, children = training(processes, tmp_path, start_new_session=True)
    os.killpg(launcher.pid, signal.SIGINT)  # as a terminal does
    assert launcher.wait(60) == 130
    assert summary(tmp_path)["stop_reason"] == "interrupted"
    assert (
        checkpoints.load_notes(RunDir(tmp_path).latest_checkpoint()).progress["updates"] == summary(tmp_path)["updates"]
    )
    assert all(map(gone, children))
    assert "Traceback" not in "".join(log.read_text() for log in [launcher.log, *(tmp_path / "logs").iterdir()])


@pytest.mark.slow
def test_no_child_outlives_a_killed_launcher_and_the_run_resumes(processes, tmp_path):
    launcher, children = training(processes, tmp_path, "--env.workers", 2, "--checkpoint.every_seconds", 0.5)
    assert len(children) == 8  # the guard, Redis, four services and two workers
    sockets = os.path.dirname((tmp_path / "gateway").read_text().removeprefix("unix:"))  # noqa: PTH120
    assert_one_line(headrace("train", "--run-dir", tmp_path, "--resume"), "still going")
    until(RunDir(tmp_path).latest_checkpoint)
    launcher.kill()
    until(lambda: all(map(gone, children)), seconds=10)
    assert not os.path.exists(sockets)  # noqa: PTH110

    updates = int(RunDir(tmp_path).latest_checkpoint().name) + 5
    assert headrace("train", tmp_path / "config.toml", "--resume", "--stop.updates", updates).returncode == 0
    result = summary(tmp_path)
    assert (result["updates"], result["ledger"]["trained"]) == (updates, 32 * updates)
    assert result["ledger"]["dropped"]["resumed"] > 0
    assert_balanced(result["ledger"])
    assert len(list((tmp_path / "checkpoints").glob("[0-9]*[0-9]"))) <= 3


@pytest.mark.slow
def test_two_runs_keep_apart_in_one_redis_and_listen_on_no_port(processes, tmp_path, redis_url):
    runs = [training(processes, tmp_path / name, env={"HEADRACE_REDIS_URL": redis_url}) for name in "ab"]
    for launcher, children in runs:
        assert not [connection for child in children for connection in child.net_connections("inet")]
        launcher.terminate()
    for (launcher, _), name in zip(runs, "ab", strict=True):
        assert launcher.wait(60) == 128 + signal.SIGTERM
        result = summary(tmp_path / name)
        assert result["ledger"]["trained"] == 32 * result["updates"]
        assert not (tmp_path / name / "redis").exists()


@pytest.mark.slow
def test_a_dead_service_ends_the_run_with_a_checkpoint(processes, tmp_path):
    launcher, children = training(processes, tmp_path)
    assert not [connection for child in children for connection in child.net_connections("inet")]
    next(child for child in children if "collector" in child.cmdline()).kill()
    assert launcher.wait(60) == 1
    assert "the collector failed: killed by SIGKILL" in launcher.log.read_text()
    assert summary(tmp_path)["stop_reason"] == "failed"
    assert int(RunDir(tmp_path).latest_checkpoint().name) == summary(tmp_path)["updates"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "workers", "message"),
    [
        ("raise", 0, "ValueError: the gears are stuck"),
        ("raise", 2, "ValueError: the gears are stuck"),
        ("spoil", 0, "reward is not finite"),
        ("hang", 0, "env.step_timeout (3 s) to step"),
        ("stall", 0, "env.step_timeout (3 s) to be made"),
        ("crash", 1, "exited with status 0"),
    ],
)
def test_a_faulty_environment_ends_the_run_with_its_error(tmp_path, fault, workers, message):
    kwargs = (
        "--env.kwargs.fault",
        fault,
        "--env.kwargs.after",
        100,
        "--env.step_timeout",
        3 if fault in ("hang", "stall") else 60,
    )
    done = headrace(
        "train", "ppo", "--env.id", "toy_envs:Aim", *kwargs, "--env.workers", workers, "--run-dir", tmp_path
    )
    assert_one_line(done, message, status=1)
    assert summary(tmp_path)["stop_reason"] == "failed"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train nope", "unknown preset 'nope'"),
        ("train", "name a preset"),
        ("train missing.toml", "cannot read missing.toml"),
        ("train ppo", "env.id is not set"),
        ("train cartpole --env.cuont 3", "unknown key"),
        ("train cartpole --seed x", "seed: input should be a valid integer"),
        ("train cartpole --resume --run-dir nowhere", "there is no run in nowhere"),
        ("train cartpole --init_from nowhere", "there is no run in nowhere"),
        ("train ppo --env.id Nope-v0 --run-dir run", "Environment `Nope` doesn't exist"),
        ("train ppo --env.id toy_envs:text --run-dir run", "Text spaces are not supported"),
        ("train cartpole --env.kwargs.wheels 3 --run-dir run", "wheels"),
        ("train cartpole --network.factory nowhere:Net --run-dir run", "network.factory: cannot import"),
        ("eval nowhere", "there is no run in nowhere"),
        ("eval x --episodes few", "--episodes"),
        ("serve gateway --listen 0.0.0.0:7700", "needs a token"),
        ("serve buffer --listen nonsense:port", "cannot listen"),
        ("dance", "invalid choice"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing_behind(tmp_path, line, message):
    assert_one_line(headrace(*line.split(), cwd=tmp_path), message)
    assert not list(tmp_path.iterdir())


def test_an_existing_run_is_never_touched(tmp_path):
    assert headrace("train", "cartpole", "--stop.updates", 1, "--run-dir", tmp_path).returncode == 0

    def contents():
        kept = [path for path in tmp_path.rglob("*") if path.is_file() and not {"logs", "redis"} & set(path.parts)]
        return {path: path.read_bytes() for path in kept}

    before = contents()
    assert_one_line(headrace("train", "cartpole", "--run-dir", tmp_path), "add --resume")
    assert_one_line(headrace("train", "--resume", "--run-dir", tmp_path, "--network.hidden", 8), "network.hidden")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = "--local.port", taken.getsockname()[1], "--stop.updates", 5
        assert_one_line(headrace("train", "--resume", "--run-dir", tmp_path, *flags), "in use")
    assert contents() == before


def test_a_terminal_gets_live_progress_and_closing_it_saves_a_checkpoint(tmp_path):
    ours, theirs = pty.openpty()
    command = [*HEADRACE, *map(str, ENDLESS), "--run-dir", tmp_path]
    with subprocess.Popen(command, stdout=theirs, env=ENVIRONMENT | {"TERM": "xterm", "COLUMNS": "120"}) as launcher:
        os.close(theirs)
        screen = b""
        while screen.count(b"steps/s") < 2:
            screen += os.read(ours, 4096)
        os.close(ours)
        launcher.send_signal(signal.SIGHUP)
    assert b"\x1b[2K" in screen  # a line is erased, and drawn again
    assert launcher.returncode == 128 + signal.SIGHUP
    assert int(RunDir(tmp_path).latest_checkpoint().name) == summary(tmp_path)["updates"]


@pytest.mark.slow
def test_a_closed_pipe_and_files_named_like_modules_do_no_harm(tmp_path):
    (tmp_path / "queue.py").write_text("raise ImportError")
    command = [sys.executable, "-P", *HEADRACE[1:], "train", "cartpole", "--stop.updates", "3", "--run-dir", "run"]
    with subprocess.Popen([*command, "--env.workers", "1"], stdout=subprocess.PIPE, cwd=tmp_path) as launcher:
        launcher.stdout.close()
    assert (launcher.returncode, summary(tmp_path / "run")["updates"]) == (0, 3)


def test_a_redis_that_is_not_there_is_named(tmp_path):
    done = headrace(
        "train", "cartpole", "--run-dir", "run", env={"HEADRACE_REDIS_URL": "unix://:secret@/nowhere"}, cwd=tmp_path
    )
    assert_one_line(done, "does not answer")
    assert "secret" not in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_run_resumes_after_a_refused_resume_and_with_unreadable_redis_data(tmp_path):
    resume = "train", "--resume", "--run-dir", tmp_path
    assert headrace("train", "cartpole", "--stop.updates", 6, "--run-dir", tmp_path).returncode == 0
    first = summary(tmp_path)
    assert_one_line(headrace(*resume, "--env.kwargs.wheels", 3, "--stop.updates", 9), "wheels")
    assert headrace(*resume).returncode == 0  # which has nothing left to do
    assert (summary(tmp_path)["updates"], summary(tmp_path)["steps_per_second"]) == (6, first["steps_per_second"])
    next((tmp_path / "redis").rglob("*.rdb")).write_text("junk")
    assert "could not read its data" in headrace(*resume, "--stop.updates", 9).stderr
    assert summary(tmp_path)["ledger"]["trained"] == 9 * 32
