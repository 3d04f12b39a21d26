"""Time UniLab's PPO on its Go2 joystick task on flat ground, and print one JSON line.

It runs in an environment of its own, made from requirements-robots.txt. The settings are UniLab's,
except that the clock ends the training. Checkpoints are evaluated afterwards, on 100 episodes of
20 s with the mean action. An episode succeeds with no fall, a mean planar velocity error under
0.2 m/s, and a mean yaw rate error under 0.3 rad/s.
"""

import argparse
import bisect
import contextlib
import copy
import json
import os
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

STARTED = time.time()
os.environ.update(WANDB_MODE="disabled", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import hydra  # noqa: E402  (imports count towards time to walk)
import torch  # noqa: E402
from rsl_rl.runners import OnPolicyRunner  # noqa: E402
from unilab.assets import ASSETS_ROOT_PATH  # noqa: E402
from unilab.base.config_adapter import EnvConfigAdapter, create_env  # noqa: E402
from unilab.base.run_control import RunComplete  # noqa: E402
from unilab.rl import RslRlVecEnvAdapter  # noqa: E402
from unilab.training import algo_config_dict, apply_env_nan_guard  # noqa: E402
from unilab.training.seed import apply_configured_training_seed  # noqa: E402

CHECKPOINT_S = 20.0
EPISODES = 100
TARGET = 0.9


def scene_without_meshes(folder: Path) -> Path:
    """The wheel lacks the meshes. They are only visual, and UniLab discards them before it simulates."""
    for name in ("go2.xml", "scene_flat.xml"):
        model = ElementTree.parse(ASSETS_ROOT_PATH / "robots" / "go2" / name)
        for parent in list(model.iter()):
            parent[:] = [child for child in parent if child.tag != "mesh" and child.get("class") != "visual"]
        model.write(folder / name)
    return folder / "scene_flat.xml"


def make_env(config, count: int, seed: int) -> RslRlVecEnvAdapter:
    task = EnvConfigAdapter(config, root_dir=Path.cwd(), algo_name="ppo").build_task_env_cfg_override()
    env = create_env(config, num_envs=count, env_cfg_override=task | {"seed": seed})
    apply_env_nan_guard(env, config.training)
    return RslRlVecEnvAdapter(env)


def train(config, seconds: float) -> tuple[float | None, list]:
    """Steps a second after the first update, and the checkpoints as (seconds, steps, policy)."""
    apply_configured_training_seed(config, cuda=False)
    marks, checkpoints = [], []

    def after_update(runner, update, *_):
        now, steps = time.time() - STARTED, (update + 1) * config.algo.num_envs * config.algo.num_steps_per_env
        marks.append((now, steps))
        if now >= min(seconds, CHECKPOINT_S * (len(checkpoints) + 1)):
            checkpoints.append((now, steps, copy.deepcopy(runner.alg.get_policy().state_dict())))
        if now >= seconds:
            raise RunComplete(reason="seconds")

    with contextlib.closing(make_env(config, config.algo.num_envs, config.algo.seed)) as env:
        runner = OnPolicyRunner(env, algo_config_dict(config))
        runner.iteration_callbacks.append(after_update)
        with contextlib.suppress(RunComplete):
            runner.learn(10**9, init_at_random_ep_len=True)
    (start, first), (end, last) = marks[0], marks[-1]
    return (last - first) / (end - start) if end > start else None, checkpoints


def evaluate(config, weights: dict) -> dict[str, float]:
    """The first episode of each environment. Every checkpoint meets the same starts and commands."""
    with contextlib.closing(make_env(config, EPISODES, config.algo.seed + 1000)) as env, torch.inference_mode():
        policy = OnPolicyRunner(env, algo_config_dict(config)).get_inference_policy()
        policy.load_state_dict(weights)
        obs = env.get_observations()
        fell, errors, steps = torch.zeros(EPISODES, dtype=torch.bool), torch.zeros(2, EPISODES), torch.zeros(EPISODES)
        for _ in range(env.max_episode_length):
            # The critic sees no noise. Its terms: gyro (3), others (39), command (3), gait phase, velocity (3).
            gyro, command, velocity = obs["critic"][:, :3], obs["critic"][:, 42:45], obs["critic"][:, -3:]
            errors[0] += ~fell * (velocity - command)[:, :2].norm(dim=1)
            errors[1] += ~fell * (gyro - command)[:, 2].abs()
            steps += ~fell
            obs = env.step(policy(obs))[0]
            fell |= env.env.state.terminated
        velocity_error, yaw_error = errors / steps
    return {
        "success_rate": int((~fell & (velocity_error < 0.2) & (yaw_error < 0.3)).sum()) / EPISODES,
        "fall_rate": int(fell.sum()) / EPISODES,
        "velocity_error": float(velocity_error.mean()),
        "yaw_rate_error": float(yaw_error.mean()),
    }


def time_to_walk(config, checkpoints: list) -> tuple[float | None, list[dict]]:
    """Bisects if the last checkpoint walks. If not, an earlier one still may, so it tries them in turn."""
    scores = {}

    def walks(index: int) -> bool:
        if index not in scores:
            seconds, steps, weights = checkpoints[index]
            scores[index] = {"seconds": seconds, "env_steps": steps, **evaluate(config, weights)}
            print(json.dumps(scores[index]), flush=True)
        return scores[index]["success_rate"] >= TARGET

    indices = range(len(checkpoints))
    first = bisect.bisect_left(indices, True, key=walks) if walks(indices[-1]) else next(filter(walks, indices), None)
    return None if first is None else scores[first]["seconds"], [scores[index] for index in sorted(scores)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--envs", type=int, default=1024)
    parser.add_argument("--hidden", default="512,256,128", help="layer widths of both the actor and the critic")
    parser.add_argument("--threads", type=int, default=2, help="for Torch; the physics always uses every core")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    overrides = ["task=go2_joystick_flat/mujoco", f"algo.seed={args.seed}", f"algo.num_envs={args.envs}"]
    overrides += [f"algo.{network}.hidden_dims=[{args.hidden}]" for network in ("actor", "critic")]
    with hydra.initialize_config_dir(str(ASSETS_ROOT_PATH.parent / "conf" / "ppo"), version_base="1.3"):
        config = hydra.compose("config", overrides)
    with tempfile.TemporaryDirectory() as folder:
        config.env.scene.model_file = str(scene_without_meshes(Path(folder)))
        steps_per_second, checkpoints = train(config, args.seconds)
        torch.set_num_threads(1)  # evaluation has small batches, and idle threads spin
        seconds_to_walk, scores = time_to_walk(config, checkpoints)
    result = {
        "steps_per_second": steps_per_second,
        "env_steps": checkpoints[-1][1],
        "seconds_to_walk": seconds_to_walk,
        "hidden": list(config.algo.actor.hidden_dims),
        "envs": config.algo.num_envs,
        "segment_steps": config.algo.num_steps_per_env,
        "epochs": config.algo.algorithm.num_learning_epochs,
        "minibatches": config.algo.algorithm.num_mini_batches,
        "checkpoints": scores,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
