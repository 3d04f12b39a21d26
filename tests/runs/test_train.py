"""Whole runs, through the launcher."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from harness import ROOT, assert_balanced, headrace, rows, summary

import headrace as api
from headrace import checkpoints, envs
from headrace.run_dir import RunDir

SMALL = {
    "algorithm.batch_steps": 256,
    "algorithm.epochs": 4,
    "algorithm.minibatches": 2,
    "algorithm.learning_rate": 3e-3,
}
SUMMARY_KEYS = {
    *("stop_reason", "seconds", "env_steps", "episodes", "updates", "mean_return", "steps_per_second"),
    *("episodes_per_second", "learner_busy", "max_staleness_trained", "compilations_after_warm_up", "ledger"),
}


def train(folder, source, overrides):
    result = api.train(source, overrides, run_dir=folder, quiet=True)
    assert_balanced(result.summary["ledger"])
    assert result.summary["compilations_after_warm_up"] == 0
    return result


def aim(folder, overrides):
    """Trains until the policy names the target."""
    stop = {"stop.mean_return": 0.99, "stop.updates": 300}
    result = train(folder, "ppo", {"env.id": "toy_envs:Aim"} | SMALL | stop | overrides)
    assert result.summary["stop_reason"] == "mean_return"
    return result


def state(folder):
    return checkpoints.load_state(RunDir(folder).latest_checkpoint())


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    """A finished run, and what the command printed. It has a staleness limit that no default has."""
    folder = tmp_path_factory.mktemp("cartpole")
    done = headrace("train", "cartpole", "--algorithm.max_staleness", 0, cwd=folder)
    assert (done.returncode, done.stderr) == (0, "")
    (run,) = (folder / "runs").iterdir()
    return run, done.stdout


def test_cartpole_learns_and_leaves_a_whole_run_directory(cartpole):
    run, printed = cartpole
    result = summary(run)
    assert result.keys() >= SUMMARY_KEYS
    assert (result["stop_reason"], result["max_staleness_trained"]) == ("mean_return", 0)
    assert 475 <= result["mean_return"] <= 500
    assert result["env_steps"] == 1024 * result["updates"] == 32 * result["ledger"]["trained"]
    assert_balanced(result["ledger"])
    assert rows(run)[-1]["updates"] == result["updates"]
    assert {path.stem for path in (run / "logs").iterdir()} == {"redis", "gateway", "collector", "buffer", "learner"}
    assert b"mean_return" in next((run / "tensorboard").iterdir()).read_bytes()
    assert "\x1b" not in printed
    assert printed.splitlines()[-1].startswith("stopped (mean_return)")


def test_eval_scores_the_run_and_repeats_itself(cartpole):
    scores = json.loads(headrace("eval", cartpole[0], "--episodes", 35, "--json").stdout)
    assert scores["mean_return"] > 400
    assert scores["episodes"] == 35
    assert api.evaluate(cartpole[0], episodes=35) == scores


def test_a_loaded_policy_drives_a_plain_environment(cartpole):
    policy, env = api.load_policy(cartpole[0]), gym.make("CartPole-v1")
    observation, steps, over = env.reset(seed=0)[0], 0, False
    while not over:
        observation, _, terminated, truncated, _ = env.step(policy(observation))
        steps, over = steps + 1, terminated or truncated
    assert steps > 200


def test_a_resumed_run_keeps_its_return_its_normaliser_and_its_staleness_limit(cartpole, tmp_path):
    run = shutil.copytree(cartpole[0], tmp_path / "moved")
    before, old = summary(run), state(run)
    # Enough for the window to hold only new episodes, and with steps too small to change the policy.
    flags = "--stop.updates", before["updates"] + 34, "--algorithm.learning_rate", 1e-7
    assert headrace("train", "cartpole", "--run-dir", run, "--resume", *flags).returncode == 0
    after, new = summary(run), state(run)

    assert (after["stop_reason"], after["updates"]) == ("updates", before["updates"] + 34)
    assert after["episodes"] >= before["episodes"] + 64
    assert after["mean_return"] > 400
    assert new["actor/normaliser/count"] == old["actor/normaliser/count"] + 34 * 1024 == after["env_steps"]
    assert new["optimiser/updates"] == after["updates"]
    assert after["max_staleness_trained"] == 0
    assert after["ledger"]["trained"] == 32 * after["updates"]
    assert_balanced(after["ledger"])


@pytest.mark.slow
def test_a_run_can_start_from_anothers_weights(cartpole, tmp_path):
    overrides = {"init_from": cartpole[0], "stop.updates": 1, "algorithm.learning_rate": 1e-9, "seed": 5}
    assert train(tmp_path, "cartpole", overrides).summary["updates"] == 1
    old, new = state(cartpole[0]), state(tmp_path)
    for name in "actor/params/network/hidden.0.kernel", "critic/params/output.kernel":
        np.testing.assert_allclose(new[name], old[name], atol=1e-6)
    assert new["actor/normaliser/count"] == old["actor/normaliser/count"] + 1024
    assert new["optimiser/updates"] == 1


@pytest.mark.slow
def test_with_staleness_0_one_seed_gives_identical_weights_however_the_slots_are_hosted(tmp_path):
    fixed = {"env.id": "Hopper-v5", "env.count": 8, "algorithm.max_staleness": 0, "stop.updates": 8} | SMALL
    spread = {"env.workers": 2, "env.streams": 4, "local.collectors": 2, "local.buffers": 2}
    for name, overrides in {"one": {}, "same": spread, "other": {"seed": 1}}.items():
        assert train(tmp_path / name, "ppo", fixed | overrides).summary["ledger"]["dropped"] == {}
    one, same, other = (state(tmp_path / name) for name in ("one", "same", "other"))
    np.testing.assert_equal(one, same)
    assert not np.array_equal(one["actor/params/log_std"], other["actor/params/log_std"])


def test_halfcheetah_learns(tmp_path):
    result = train(tmp_path, "halfcheetah", {"stop.mean_return": 500, "stop.env_steps": 600_000})
    assert result.summary["stop_reason"] == "mean_return"
    assert result.summary["max_staleness_trained"] <= 1


@pytest.mark.slow
def test_appo_learns_on_several_of_every_service_and_device_and_keeps_its_best(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    replicas = {"local.gateways": 2, "local.collectors": 2, "local.buffers": 2, "env.count": 8}
    checks = {"eval.every_steps": 4096, "eval.episodes": 4, "stop.mean_return": 300, "stop.env_steps": 500_000}
    result = train(tmp_path, "appo", {"env.id": "CartPole-v1"} | replicas | checks)
    assert result.summary["stop_reason"] == "mean_return"
    assert result.summary["max_staleness_trained"] <= 2
    assert "2 x cpu" in (tmp_path / "logs" / "learner.log").read_text()

    best = max((row for row in rows(tmp_path) if "eval" in row), key=lambda row: row["eval"]["mean_return"])
    assert result.policy(best=True).updates == best["updates"]
    assert api.evaluate(tmp_path, episodes=4, best=True)["mean_return"] == pytest.approx(
        best["eval"]["mean_return"], rel=0.1
    )


@pytest.mark.slow
def test_a_stuck_evaluation_does_not_stall_training(tmp_path):
    endless = {"env.id": "toy_envs:Counter", "env.kwargs.length": -1, "eval.every_steps": 1, "eval.max_steps": 10**9}
    assert train(tmp_path, "ppo", SMALL | endless | {"stop.updates": 100}).summary["updates"] == 100
    assert not any("eval" in row for row in rows(tmp_path))


@pytest.mark.slow
def test_every_kind_of_space_is_learnt_with_weights_too_large_to_send_inline(tmp_path):
    large = {"network.hidden": [768, 768], "algorithm.learning_rate": 3e-4, "algorithm.gamma": 0}
    result = train(
        tmp_path, "ppo", {"env.id": "toy_envs:Copy", "stop.mean_return": 4.5, "stop.updates": 400} | SMALL | large
    )
    assert result.summary["stop_reason"] == "mean_return"
    assert api.evaluate(tmp_path)["success_rate"] > 0.8
    env = toy_envs.Copy()
    assert env.action_space.contains(result.policy()(env.reset()[0], sample=True))


@pytest.mark.slow
def test_uneven_waiting_environments_train_within_the_staleness_and_drop_limits(tmp_path):
    uneven = {"env.kwargs.sleep": 0.004, "env.count": 24, "algorithm.max_staleness": 2, "algorithm.batch_steps": 128}
    result = aim(tmp_path, uneven).summary
    assert "threaded=True" in (tmp_path / "logs" / "gateway.log").read_text()
    assert 1 <= result["max_staleness_trained"] <= 2
    stale = result["ledger"]["dropped"].get("stale", 0)
    assert stale == sum(result["stale_by_stream"].values()) <= 0.05 * result["ledger"]["produced"]


@pytest.mark.slow
def test_heavy_environments_run_in_worker_processes(tmp_path):
    (pids := tmp_path / "pids").mkdir()
    aim(tmp_path / "run", {"env.kwargs": {"burn": 0.001, "pids": str(pids)}, "env.count": 4})
    assert len(list(pids.iterdir())) >= min(2, envs.usable_cores())


@pytest.mark.slow
def test_the_example_network_and_algorithm_plug_in(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    own = {
        "algorithm.name": "reinforce:Reinforce",
        "algorithm.step_size": 0.02,
        "network.factory": "residual_network:Residual",
    }
    stop = {"stop.mean_return": 0.99, "stop.updates": 200}
    result = train(tmp_path, "ppo", {"env.id": "toy_envs:Aim", "algorithm.batch_steps": 256} | own | stop)
    assert result.summary["stop_reason"] == "mean_return"
    assert [result.policy()(target) for target in (0, 1)] == [0, 1]
