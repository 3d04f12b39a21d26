"""Whole runs that learn from a replay."""

import re

import pytest
from harness import assert_balanced, headrace, rows, summary, until

import headrace as api

SMALL = ["--network.hidden", 32, 32, "--algorithm.critic_hidden", 64, 64]


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("preset", ["sac", "td3", "flashsac"])
def test_each_algorithm_solves_pendulum(preset, tmp_path):
    limits = "--stop.mean_return", -250, "--stop.env_steps", 150_000
    done = headrace("train", preset, "--env.id", "Pendulum-v1", "--run-dir", tmp_path, *SMALL, *limits)
    assert done.returncode == 0, done.stderr
    result = summary(tmp_path)
    assert (result["stop_reason"], result["compilations_after_warm_up"], result["skipped_updates"]) == (
        "mean_return",
        0,
        0,
    )
    assert result["ledger"]["dropped"] == {}
    assert result["ledger"]["pending"] <= 3 * 16  # which holds the update-to-data ratio
    assert api.evaluate(tmp_path, episodes=30)["mean_return"] > -300


@pytest.mark.slow
@pytest.mark.parametrize("gain", [1e-4, 1e4])
def test_the_scale_of_rewards_and_the_bounds_of_actions_do_not_matter(gain, tmp_path):
    env = "--env.id", "toy_envs:odd_pendulum", "--env.kwargs.gain", gain
    limits = f"--stop.mean_return={-250 * gain}", "--stop.env_steps", 150_000
    assert headrace("train", "sac", *env, "--run-dir", tmp_path, *SMALL, *limits).returncode == 0
    assert summary(tmp_path)["stop_reason"] == "mean_return"


@pytest.mark.slow
def test_a_killed_run_gets_its_whole_replay_back(processes, tmp_path):
    flags = "--env.id", "Pendulum-v1", "--run-dir", tmp_path, *SMALL, "--algorithm.replay_steps", 4096
    launcher = processes.start("train", "sac", *flags, "--checkpoint.every_seconds", 1)
    until(lambda: rows(tmp_path) and rows(tmp_path)[-1]["updates"] > 40 and list(tmp_path.glob("checkpoints/*[0-9]")))
    launcher.kill()
    launcher.wait()
    before = len(rows(tmp_path))
    until(
        lambda: (
            headrace(
                "train", "--resume", "--run-dir", tmp_path, "--stop.updates", rows(tmp_path)[-1]["updates"] + 2
            ).returncode
            == 0
        )
    )
    assert int(re.findall(r"the replay has (\d+) steps", (tmp_path / "logs" / "learner.log").read_text())[-1]) >= 4096
    assert all(row["critic_loss"] is not None for row in rows(tmp_path)[before:])
    assert_balanced(ledger := summary(tmp_path)["ledger"])
    assert "rolled_back" not in ledger["dropped"]
