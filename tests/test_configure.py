import subprocess
import sys

import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

from headrace import InputError, configure, flags, run_setup
from headrace.config import Config

FILE = 'preset = "cartpole"\nseed = 3\n\n[network]\nhidden = [8]\n'


def build(source, line=""):
    return configure.build(configure.override(configure.read(source), flags.parse(line.split())))


@pytest.mark.parametrize("count", [16, 24, 64, 100, 256])
def test_halfcheetah_does_the_same_work_for_any_count(count):
    config = build("halfcheetah", f"--env.count {count}")
    algorithm = config.algorithm
    assert config.batch_items * config.segment_steps == 4096
    assert (algorithm.epochs, algorithm.batch_steps // algorithm.minibatches) == (4, 1024)
    assert (config.network.hidden, config.network.activation, config.network.normalise) == ((64, 64), "tanh", True)


@given(st.integers(0, 5000), st.integers(1, 5000))
def test_an_unset_segment_length_always_divides_the_batch(count, steps):
    keys = {"env.id": "x", "env.count": count, "algorithm.batch_steps": steps, "algorithm.minibatches": 1}
    config = configure.build(keys)
    assert config.batch_items * config.segment_steps == steps


def test_flags_take_the_forms_that_people_type():
    line = "--stop.env-steps 1e5 --run-dir=x --network.hidden 32 16 --network.normalise False --network.log_std -1"
    config = build("CartPole", line + " --env.kwargs.a-b 2 --env.kwargs.c True --env.kwargs.d 4x4 --seed 7")
    assert (config.stop.env_steps, config.run_dir, config.seed) == (100_000, "x", 7)
    assert (config.network.hidden, config.network.normalise, config.network.log_std) == ((32, 16), False, -1)
    assert config.env.kwargs == {"a-b": 2, "c": True, "d": "4x4"}
    assert build("cartpole", "--network.hidden [4,5]").network.hidden == (4, 5)


def test_stop_flags_replace_the_presets():
    assert build("cartpole").stop.mean_return == 475
    assert build("cartpole", "--stop.updates 3").stop.model_dump(exclude_none=True) == {"updates": 3}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--env.cuont 3", "unknown key 'env.cuont': did you mean env.count"),
        ("--algorithm.gama 0.9", "did you mean algorithm.gamma"),
        ("--env.count many", "env.count: input should be a valid integer"),
        ("--env.count 1.5", "env.count"),
        ("--algorithm.gamma nan", "algorithm.gamma"),
        ("--algorithm.max_staleness -1", "algorithm.max_staleness"),
        ("--algorithm.name dqn", "unknown algorithm 'dqn'"),
        ("--algorithm.segment_steps 100", "must divide"),
        ("--algorithm.minibatches 7", "must divide"),
        ("--env.id none", "env.id is not set"),
        ("--env 3", "table"),
        ("--seed", "takes one value"),
        ("--seed.x 1", "unknown key"),
    ],
)
def test_bad_flags_name_their_key(line, message):
    with pytest.raises(InputError, match=message):
        build("cartpole", line)


@pytest.mark.parametrize("saved", [FILE.encode("utf-8-sig"), FILE.replace("\n", "\r\n\r\n").encode()])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "a.toml").write_bytes(saved)
    assert build(tmp_path / "a.toml") == build("cartpole", "--seed 3 --network.hidden 8")


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (FILE.encode("utf-16"), "not UTF-8"),
        (b"seed = ", "not valid TOML"),
        (b"preset = 'nope'", "unknown preset 'nope'"),
        (b"seed = true\nenv.count = 0", "seed: input should be a number"),
        (b"[Env]\nid = 'x'", "did you mean env.id"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * (2**20 + 1), "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_fault(tmp_path, saved, message):
    (tmp_path / "a.toml").write_bytes(saved)
    with pytest.raises(InputError, match=message):
        build(tmp_path / "a.toml")


def test_a_runs_config_is_accepted_back(tmp_path):
    overrides = {"run_dir": str(tmp_path / "run"), "env.kwargs.map": {"a.b": [1, float("inf")]}, "stop.seconds": 5}
    run, config = run_setup.create("cartpole", overrides)
    assert (
        run.config()
        == config
        == configure.build(configure.to_keys(Config.model_validate_json(config.model_dump_json())))
    )
    assert build(run.config_file) == config.model_copy(update={"run_dir": None})


def test_a_resume_keeps_the_runs_settings_and_takes_what_changed(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text(FILE)
    run, config = run_setup.create(file, {"run_dir": str(tmp_path / "run"), "algorithm.max_staleness": 0, "seed": 4})
    assert run_setup.resume(run, file, {}) == run_setup.resume(run, None, {}) == config

    file.write_text(FILE + "[stop]\nupdates = 9\n")
    resumed = run_setup.resume(run, file, {"env.count": 8})
    assert (resumed.algorithm.max_staleness, resumed.seed, resumed.env.count) == (0, 4, 8)
    assert resumed.stop.model_dump(exclude_none=True) == {"updates": 9}
    file.write_text(FILE + "[algorithm]\nclip = 0.5\n")
    assert run_setup.resume(run, file, {}).algorithm.clip == 0.5
    file.write_text(FILE)
    assert run_setup.resume(run, file, {"env.count": 32}) == config
    with pytest.raises(InputError, match=r"network\.hidden is \[8\]"):
        run_setup.resume(run, file, {"network.hidden": [9]})
    with pytest.raises(InputError, match=r"env\.id"):
        run_setup.resume(run, "halfcheetah", {})


def test_a_users_own_files_are_never_overwritten(tmp_path):
    (tmp_path / "logs").mkdir()
    with pytest.raises(InputError, match="would be overwritten"):
        run_setup.create("cartpole", {"run_dir": str(tmp_path)})
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]


def test_the_config_reference_is_up_to_date():
    fresh = subprocess.run([sys.executable, ROOT / "docs" / "config.py"], capture_output=True, text=True, check=True)
    assert fresh.stdout == (ROOT / "docs" / "config.md").read_text(), "run `make docs`"


def test_another_variant_of_grpo_brings_its_own_defaults_but_keeps_chosen_settings():
    saved = configure.to_keys(configure.build({"tasks.source": "a:b", "algorithm.clip_low": 0.1}))
    settings = configure.build(configure.override(saved, {"algorithm.name": "gspo"})).algorithm
    assert (settings.ratio, settings.minibatches, settings.clip_high, settings.clip_low) == ("sequence", 2, 4e-4, 0.1)
