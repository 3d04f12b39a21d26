"""Whole runs of robot tasks."""

import json

import numpy as np
import pytest
from harness import ENVIRONMENT, ROOT, assert_balanced, headrace, rows, summary

import headrace as api
from headrace import checkpoints

EXAMPLE = {"PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}:{ROOT / 'examples' / 'reach'}"}


@pytest.mark.slow
def test_a_users_own_task_learns_with_a_privileged_critic_and_logs_its_terms(tmp_path, monkeypatch):
    flags = "--env.count", 64, "--stop.env_steps", 150_000, "--algorithm.gamma", 0.9, "--network.log_std", -1.5
    done = headrace("train", "ppo", "--env.id", "reach:Reach", "--run-dir", tmp_path, *flags, env=EXAMPLE)
    assert done.returncode == 0, done.stderr
    result = summary(tmp_path)
    terms = {name: value for name, value in result["measures"].items() if name.startswith("reward/")}
    assert terms.keys() == {"reward/action_rate", "reward/distance"}
    assert sum(terms.values()) == pytest.approx(result["mean_return"], rel=1e-4)
    assert rows(tmp_path)[-1]["measures"]["distance"] < 0.08

    state = checkpoints.load_state(checkpoints.latest(tmp_path / "checkpoints"))
    assert state["actor/params/network/hidden.0.kernel"].shape[0] == 12
    assert state["critic/params/hidden.0.kernel"].shape[0] == 15
    assert api.load_policy(tmp_path)({"policy": np.zeros(12)}).shape == (3,)
    monkeypatch.syspath_prepend(ROOT / "examples" / "reach")
    assert api.evaluate(tmp_path, episodes=50)["measures"]["distance"] < 0.04  # 0.16 if it does nothing


@pytest.mark.slow
def test_the_quadruped_learns_to_keep_its_feet_and_exports_what_a_robot_needs(tmp_path):
    api.train("quadruped", stop={"env_steps": 500_000}, run_dir=tmp_path, quiet=True)
    assert api.evaluate(tmp_path, episodes=32)["mean_length"] > 400  # about 40 at first
    manifest = json.loads((api.export(tmp_path) / "manifest.json").read_text())
    assert [(part["name"], part["shape"][1]) for part in manifest["inputs"]] == [("obs", 47)]
    assert manifest["environment"]["target"] == "home + action_scale * action"


@pytest.mark.slow
def test_diverged_simulations_are_counted_and_never_trained_on(tmp_path):
    flags = (
        "--network.hidden",
        8,
        "--algorithm.critic_hidden",
        8,
        "--stop.updates",
        12,
        "--algorithm.start_steps",
        0,
        "--algorithm.gamma",
        0,
    )
    done = headrace("train", "sac", "--env.id", "toy_robots:Fragile", "--run-dir", tmp_path, *flags)
    assert done.returncode == 0, done.stderr
    result = summary(tmp_path)
    assert result["diverged_episodes"] > 50
    assert (result["skipped_updates"], result["ledger"]["dropped"]) == (0, {})
    assert_balanced(result["ledger"])
    state = checkpoints.load_state(checkpoints.latest(tmp_path / "checkpoints"))
    # A diverged step's reward is 0, and any other's is 0.02.
    assert state["returns/normaliser/mean"] == pytest.approx(0.02)
    assert state["privileged/mean"].tolist() == [7]


def test_an_unknown_reward_is_refused_at_the_start(tmp_path):
    done = headrace("train", "quadruped", "--env.kwargs.rewards.speed", 1, "--run-dir", tmp_path / "run")
    assert (done.returncode, (tmp_path / "run").exists()) == (2, False)
    assert "unknown reward 'speed'" in done.stderr.splitlines()[-1]
