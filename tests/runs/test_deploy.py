"""`export`, and `eval` with its video and its arguments, on runs that need no training."""

import ctypes.util
import json
import os
import shutil
import sys

import av
import gymnasium as gym
import jax
import numpy as np
import onnxruntime
import pytest
import toy_envs
from harness import ROOT, headrace

import headrace as api
from headrace import algorithms, checkpoints, cli, compilation, configure, envs, trees
from headrace.deploy import operators
from headrace.run_dir import RunDir
from headrace.spaces import Spaces


@pytest.fixture
def cartpole(tmp_path):
    return shutil.copytree(ROOT / "tests" / "stored" / "format-1", tmp_path / "run")


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    """An untrained quadruped, whose episodes last 20 steps."""
    run = RunDir(tmp_path_factory.mktemp("robot"))
    config = configure.build(configure.read("quadruped") | {"env.kwargs.episode_seconds": 0.4})
    env, random = envs.factory_of(config.env)(), np.random.default_rng(0)
    spaces = Spaces(env.observation_space, env.action_space)
    shapes = algorithms.build(config, spaces).actor.shapes()
    weights = jax.tree.map(lambda like: np.float32(random.uniform(-0.05, 0.05, like.shape)), shapes)
    weights["normaliser"]["variance"] += 1
    notes = checkpoints.Notes(1, spaces, {"updates": 1}, None)
    checkpoints.save(run.checkpoints, trees.flatten({"actor": weights}), notes, keep=1)
    run.write_config(config)
    shutil.copy(ROOT / "tests" / "stored" / "format-1" / "run.json", run.manifest)
    return run.path


class Fading(gym.Wrapper):
    """CartPole at 100 steps a second. Each instance has episodes of its own length, and ends them by diverging."""

    metadata = {"render_fps": 100}  # noqa: RUF012

    def __init__(self, render_mode=None, blank=False):
        super().__init__(gym.make("CartPole-v1"))
        self.length, self.blank = 42 if render_mode else 10, blank

    def reset(self, **options):
        self.steps = 0
        return self.env.reset(**options)

    def step(self, action):
        self.steps += 1
        return self.env.step(action)[0], 1.0, False, self.steps == self.length, {"diverged": True}

    def render(self):
        return None if self.blank else np.full((15, 21, 3), 5 * self.steps, np.uint8)


@pytest.fixture
def fading(monkeypatch):
    monkeypatch.setattr(toy_envs, "fading", lambda **kwargs: Fading(**kwargs), raising=False)
    monkeypatch.setenv("MUJOCO_GL", os.environ.get("MUJOCO_GL", ""))  # or a video would set it for later tests
    return "toy_envs:fading"


def frames_of(path):
    with av.open(path) as file:
        return file.streams.video[0].average_rate, [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


def command(capsys, monkeypatch, *arguments):
    """The status and output of `headrace`, without the cost of another process."""
    monkeypatch.setattr(compilation, "use_persistent_cache", lambda: None)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    with pytest.raises(SystemExit) as exit:
        cli.main(list(map(str, arguments)))
    return exit.value.code, "".join(capsys.readouterr())


def test_an_export_balances_the_pole_and_outlives_a_failed_one(cartpole, monkeypatch):
    folder = api.export(cartpole)
    session, env = onnxruntime.InferenceSession(folder / "policy.onnx"), gym.make("CartPole-v1")
    observation = env.reset(seed=0)[0]
    for _ in range(300):
        observation, _, fallen, *_ = env.step(session.run(["action"], {"obs": observation[None]})[0][0])
        assert not fallen

    before = {file: file.read_bytes() for file in folder.iterdir()}
    monkeypatch.setitem(operators._RULES, "argmax", operators._RULES["argmin"])
    with pytest.raises(api.HeadraceError, match="nothing was exported"):
        api.export(cartpole)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_robots_manifest_describes_the_models_input_and_output(robot):
    manifest = json.loads((api.export(robot) / "manifest.json").read_text(), parse_constant=pytest.fail)
    (seen,), (action,), task = manifest["inputs"], manifest["outputs"], manifest["environment"]
    assert (seen["name"], seen["shape"]) == ("obs", ["batch", sum(term["size"] for term in task["observation_layout"])])
    assert action["shape"] == ["batch", len(task["joints"])]
    assert task["control_hz"] == 50


def test_a_video_shows_the_episode_that_is_scored_in_real_time(cartpole, fading):
    scores = api.evaluate(cartpole, episodes=2, env_id=fading, video=True)
    assert (scores["mean_length"], scores["diverged_episodes"]) == ((42 + 10) / 2, 2)
    rate, frames = frames_of(scores["video"])
    assert rate == 25
    np.testing.assert_allclose([frame.mean() for frame in frames], 5 * np.arange(0, 42, 4), atol=3)


def test_a_robot_is_filmed_with_no_display_and_scores_the_same(robot):
    result = headrace("eval", robot, "--episodes", 3, "--video", "--json", env={"DISPLAY": ""})
    if "needs EGL" in result.stderr and not ctypes.util.find_library("EGL"):
        pytest.skip("this machine has no EGL")
    scores = json.loads(result.stdout)
    rate, frames = frames_of(scores.pop("video"))
    assert (rate, len(frames)) == (25, 11)
    assert np.abs(frames[0].astype(int) - frames[-1]).mean() > 0.1
    plain = api.evaluate(robot, episodes=3)
    assert scores.pop("measures") == pytest.approx(plain.pop("measures"), rel=1e-5)
    assert scores == pytest.approx(plain, rel=1e-5)


def test_flags_go_on_top_of_the_runs_arguments(robot, capsys, monkeypatch):
    flags = "--episodes", 2, "--backend", "mujoco", "--env.kwargs.rewards.action_rate", 0
    status, text = command(capsys, monkeypatch, "eval", robot, *flags, "--env.kwargs.control_seconds", 0.04)
    assert status == 0
    assert "mean_length: 10\n" in text
    assert "measures:\n  " in text
    assert "  reward/" in text
    assert "action_rate" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval --backend motrix", "CartPole-v1 has no backends"),
        ("eval --env.count 3", "unknown argument '--env.count'"),
        ("eval --video --env.id toy_envs:Counter", "must take render_mode='rgb_array'"),
        ("eval --video --env.id toy_envs:fading --env.kwargs.blank", "render() must return uint8"),
        ("export --dtype bfloat16", "only as float32"),
    ],
)
def test_a_refusal_is_one_line(arguments, message, cartpole, fading, capsys, monkeypatch):
    name, *flags = arguments.split()
    status, text = command(capsys, monkeypatch, name, cartpole, *flags)
    assert (status, text.count("\n")) == (2, 1)
    assert message in text
    assert not list(cartpole.glob("*.mp4*"))
