"""Whole runs that train a language model."""

import json
import shutil

import pytest
from harness import ROOT, assert_balanced, headrace, rows, summary, until

import headrace as api
from headrace import checkpoints
from headrace.run_dir import RunDir


def train(run, preset, **keys):
    flags = [word for key, value in keys.items() for word in (f"--{key.replace('__', '.')}", value)]
    done = headrace("train", preset, "--run-dir", run, *flags)
    assert done.returncode == 0, done.stderr
    assert_balanced(summary(run)["ledger"])
    assert summary(run)["compilations_after_warm_up"] == 0
    return summary(run)


def text_of(run):
    return "".join(path.read_text() for path in sorted((run / "transcripts").iterdir()))


def test_a_run_learns_within_its_staleness_limit_and_resumes_with_new_tasks(tmp_path):
    first = train(tmp_path, "slow-tools", env__kwargs__mean_seconds=0.005, stop__mean_return=20, stop__updates=200)
    assert first["stop_reason"] == "mean_return"
    assert 0 < first["max_staleness_trained"] <= 3
    assert first["env_steps"] == first["updates"] * 8 * 4 * 4
    assert "=== group" in text_of(tmp_path)

    shutil.rmtree(tmp_path / "redis")
    shutil.rmtree(tmp_path / "transcripts")
    second = api.train(resume=True, quiet=True, run_dir=tmp_path, stop={"updates": first["updates"] + 3}).summary
    assert_balanced(second["ledger"])
    assert second["max_staleness_trained"] <= 3
    assert second["mean_return"] > 18
    assert second["endings"]["done"] > first["endings"]["done"]
    assert int(text_of(tmp_path).split()[2].rstrip(",")) >= first["ledger"]["trained"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_calculator_learns_tool_use_that_holds_for_unseen_tasks_and_exports_it(tmp_path):
    train(
        tmp_path, "calculator", stop__mean_return=0.6, stop__updates=2000, eval__every_steps=20_000, eval__episodes=50
    )
    before, after = (json.loads(headrace("eval", tmp_path, "--json", *flag).stdout) for flag in (["--base"], []))
    assert before["success_rate"] < 0.2 < 0.45 < after["success_rate"]
    assert after["mean_length"] > 2
    assert "</tool_call><|end|><|tool|>" in text_of(tmp_path)
    best = checkpoints.load_notes(RunDir.checkpoint_of(tmp_path, best=True)[1]).scores
    assert best["mean_return"] == max(row["eval"]["mean_return"] for row in rows(tmp_path) if "eval" in row)
    assert api.evaluate(tmp_path, best=True, episodes=50)["mean_return"] == pytest.approx(best["mean_return"], abs=0.05)

    assert headrace("export", tmp_path).stdout.strip() == str(tmp_path / "export")
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    question, tools = [{"role": "user", "content": "What is 412 minus 57?"}], [{"function": {"name": "calculator"}}]
    prompt = tokenizer.apply_chat_template(question, tools, add_generation_prompt=True, return_tensors="pt")
    said = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").generate(**prompt, max_new_tokens=16)
    assert '<|assistant|><tool_call>{"name": "calculator", "arguments": {"expression": "412' in tokenizer.decode(
        said[0]
    )


@pytest.mark.slow
def test_when_synchronous_the_learner_sees_the_samplers_own_probabilities_with_replicas_and_workers(tmp_path):
    replicas = {"local__collectors": 2, "local__gateways": 2, "env__workers": 1, "env__count": 6}
    done = train(
        tmp_path, "slow-tools", **replicas, algorithm__max_staleness=0, env__kwargs__mean_seconds=0, stop__updates=8
    )
    assert (done["max_staleness_trained"], done["env_steps"]) == (0, 8 * 8 * 4 * 4)
    assert max(row["log_prob_gap"] for row in rows(tmp_path)) < 1e-5


@pytest.mark.slow
def test_a_fault_costs_only_its_episode_and_is_not_scored(tmp_path):
    done = train(
        tmp_path,
        "slow-tools",
        env__id="toy_text_envs:Faulty",
        env__step_timeout=2,
        algorithm__max_staleness=0,
        stop__updates=2,
    )
    assert done["endings"] == {"done": 48, "out_of_context": 4, "failed": 8, "timed_out": 4}
    assert sorted(done["unscored_by_cause"].values()) == [4, 4, 4]
    assert done["unscored_by_cause"]["step raised KeyError"] == 4
    assert (done["mean_return"], done["episodes"], done["ledger"]["dropped"]) == (5, 52, {})
    assert "Traceback" in text_of(tmp_path)
    assert "\x1b" not in text_of(tmp_path)


@pytest.mark.slow
def test_an_environment_that_never_works_ends_the_run_with_its_cause(tmp_path):
    done = headrace("train", "slow-tools", "--run-dir", tmp_path, "--env.id", "toy_text_envs:Broken")
    assert done.returncode == 1
    assert "reset raised RuntimeError: RuntimeError: no licence" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "cause", "dropped"),
    [
        ({"algorithm__max_drop_share": 0.5}, "stale", True),
        ({"algorithm__max_drop_share": 0, "env__group_timeout": 4}, "env.group_timeout", False),
    ],
)
def test_a_straggler_is_dropped_or_its_group_goes_without_it_at_the_deadline(keys, cause, dropped, tmp_path):
    done = train(tmp_path, "slow-tools", env__id="toy_text_envs:Straggling", stop__updates=30, **keys)
    assert done["unscored_by_cause"][cause] >= 1
    assert ("stale" in done["ledger"]["dropped"], "stale_group_seconds" in done) == (dropped, dropped)
    assert done["max_staleness_trained"] <= 3


@pytest.mark.slow
def test_groups_with_equal_rewards_are_replaced_but_never_stall_a_run(tmp_path):
    done = train(
        tmp_path, "slow-tools", env__id="toy_text_envs:Constant", algorithm__equal_rewards="replace", stop__updates=8
    )
    assert done["ledger"]["dropped"]["equal_rewards"] > 2 * done["ledger"]["trained"]
    assert (done["mean_return"], done["skipped_updates"]) == (1, 0)


@pytest.mark.slow
def test_a_run_goes_on_when_one_collector_drains_and_another_is_killed(processes, redis_url, empty_redis, tmp_path):
    processes.serve("buffer", env={"HEADRACE_REDIS_URL": redis_url})
    flags = "--run-dir", tmp_path, "--env.kwargs.mean_seconds", 0.01, "--stop.seconds", 600
    learner = processes.serve("learner", "slow-tools", *flags, buffer="buffer")
    processes.serve("gateway", buffer="buffer", collector="collector")

    def trains_on():
        target = (rows(tmp_path) or [{"updates": 0}])[-1]["updates"] + 10
        until(lambda: rows(tmp_path) and rows(tmp_path)[-1]["updates"] >= target)
        return rows(tmp_path)[-1]

    collector = processes.serve("collector", buffer="buffer", learner="learner")
    trains_on()
    collector.terminate()
    assert collector.wait(30) == 0
    collector = processes.serve("collector", buffer="buffer", learner="learner")
    assert "failed" not in trains_on()["endings"]
    collector.kill()
    processes.serve("collector", buffer="buffer", learner="learner")
    assert trains_on()["ledger"]["dropped"]["abandoned"] > 0
    learner.terminate()
    assert learner.wait(30) == 0
    assert_balanced(summary(tmp_path)["ledger"])
    assert summary(tmp_path)["max_staleness_trained"] <= 3


@pytest.mark.slow
def test_the_example_with_tools_trains_adapters_with_a_kl_term(tmp_path):
    example = {
        f"{key}": f"agent_with_tools:{name}"
        for key, name in [("env__tools", "price"), ("env__reward", "reward"), ("tasks__source", "order")]
    }
    small = {"model__id": "headrace:calculator", "sampler__context_tokens": 128, "sampler__turn_tokens": 16}
    done = train(tmp_path, "gspo", **example, **small, algorithm__kl_weight=0.01, stop__updates=3)
    assert (done["updates"], done["unscored_by_cause"].keys() - {"stale"}) == (3, set())
    assert all("lora" in name for name in checkpoints.load_weights(RunDir(tmp_path).latest_checkpoint()))
    assert "kl" in rows(tmp_path)[-1]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["grpo"], "tasks.source is not set"),
        (["calculator", "--model.overrides.model_type", "mamba"], "model type 'mamba' is not supported"),
        (["calculator", "--network.hidden", "3"], "network.hidden does not apply to the algorithm grpo"),
        (["calculator", "--sampler.context_tokens", "9000"], "the model has only 8192 positions"),
        (["calculator", "--tasks.source", ROOT / "README.md"], "README.md"),
    ],
)
def test_a_run_that_cannot_work_is_refused_in_one_line_and_leaves_nothing(flags, named, tmp_path):
    done = headrace("train", *flags, "--run-dir", tmp_path / "run")
    assert (done.returncode, done.stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert named in done.stderr


@pytest.mark.slow
def test_a_blocking_call_in_an_async_step_costs_only_its_episode(tmp_path):
    done = train(tmp_path, "slow-tools", env__id="toy_text_envs:Blocking", env__step_timeout=6, stop__updates=6)
    assert done["unscored_by_cause"]["step raised BlockedTheEventLoop"] == done["endings"]["failed"] == 1


@pytest.mark.slow
def test_failures_are_reported_even_if_they_leave_nothing_to_train_on(processes, tmp_path):
    processes.start("train", "slow-tools", "--run-dir", tmp_path, "--env.id", "toy_text_envs:Breaking")
    until(lambda: rows(tmp_path) and rows(tmp_path)[-1]["unscored_by_cause"].get("reset raised KeyError", 0) > 300)
    assert "KeyError: 'gone'" in text_of(tmp_path)
