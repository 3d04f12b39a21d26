"""Runs that released versions wrote must still open."""

import shutil

import pytest
from harness import ROOT, assert_balanced, summary

import headrace

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize("stored", sorted(STORED.glob("format-?")), ids=lambda path: path.name)
def test_a_stored_run_scores_and_resumes(stored, tmp_path):
    run, before = shutil.copytree(stored, tmp_path / "run"), summary(stored)
    assert headrace.evaluate(run, episodes=5)["mean_return"] > 400
    after = headrace.train(resume=True, quiet=True, run_dir=run, stop={"updates": before["updates"] + 1}).summary
    assert after["env_steps"] == before["env_steps"] + 1024
    assert after["mean_return"] > 200
    assert after["ledger"]["trained"] == before["ledger"]["trained"] + 32
    assert_balanced(after["ledger"])


@pytest.mark.slow
@pytest.mark.parametrize("stored", sorted(STORED.glob("format-?-agent")), ids=lambda path: path.name)
def test_a_stored_agent_run_scores_exports_and_resumes(stored, tmp_path):
    run, before = shutil.copytree(stored, tmp_path / "run"), summary(stored)
    assert headrace.evaluate(run)["success_rate"] == pytest.approx(0.175, abs=0.011)  # its base has 0.145
    assert (headrace.export(run) / "model.safetensors").exists()
    after = headrace.train(resume=True, quiet=True, run_dir=run, stop={"updates": before["updates"] + 1}).summary
    assert after["endings"]["done"] > before["endings"]["done"]
    assert after["ledger"]["trained"] == before["ledger"]["trained"] + 16
    assert_balanced(after["ledger"])


@pytest.mark.slow
@pytest.mark.parametrize("stored", sorted(STORED.glob("format-?-realtime")), ids=lambda path: path.name)
def test_a_stored_real_time_run_scores_and_resumes_with_all_its_episodes(stored, tmp_path):
    run, kept = shutil.copytree(stored, tmp_path / "run"), len(list(stored.glob("episodes/*")))
    assert headrace.evaluate(run, episodes=50, base=True)["success_rate"] == pytest.approx(0.36, abs=0.15)
    after = headrace.train(resume=True, quiet=True, run_dir=run, stop={"episodes": kept + 2}).summary
    assert (after["updates"], after["env_steps"]) == (summary(stored)["updates"] + 2, 54 * (kept + 2))
    assert_balanced(after["ledger"])
