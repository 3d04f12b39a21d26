"""Time Stable-Baselines3 or SBX with EnvPool on a control task, and print one JSON line.

It runs in an environment of its own, made from requirements.txt. The PPO work is that of the
`halfcheetah` preset: separate 64x64 tanh networks, normalised observations, 4,096 steps an update,
and 4 epochs of minibatches of 1,024.
"""

import argparse
import importlib
import json
import time

STARTED = time.time()

import envpool  # noqa: E402  (imports count towards time to target)
import numpy as np  # noqa: E402
import torch  # noqa: E402
from stable_baselines3.common.callbacks import BaseCallback  # noqa: E402
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize  # noqa: E402

WARM_UP_S = 3.0
STEPS_PER_UPDATE = 4096


class EnvPool(VecEnv):
    """EnvPool behind SB3's vector interface, resetting in the same step."""

    def __init__(self, env_id: str, count: int, seed: int) -> None:
        self.pool = envpool.make(env_id, env_type="gymnasium", num_envs=count, seed=seed)
        super().__init__(count, self.pool.observation_space, self.pool.action_space)

    def reset(self):
        return self.pool.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        obs, reward, terminated, truncated, _ = self.pool.step(self.actions)
        done = terminated | truncated
        infos = [{} for _ in range(self.num_envs)]
        ended = np.flatnonzero(done)
        for i in ended:
            infos[i] = {"terminal_observation": obs[i].copy(), "TimeLimit.truncated": not terminated[i]}
        if ended.size:
            fresh, info = self.pool.reset(ended.astype(np.int32))
            obs = obs.copy()
            obs[info["env_id"]] = fresh
        return obs, reward, done, infos

    def get_attr(self, *_, **__):
        return [None] * self.num_envs

    set_attr = env_method = env_is_wrapped = close = get_attr


class Stopwatch(BaseCallback):
    """Marks steady-state progress and stops at the target return or the time limit."""

    def __init__(self, seconds: float, target: float, window: int) -> None:
        super().__init__()
        self.seconds, self.target, self.window = seconds, target, window
        self.first_update: float | None = None
        self.reached: float | None = None
        self.marks: list[tuple[float, int]] = []
        self.returns: list[float] = []

    def _on_rollout_start(self) -> None:
        now = time.time()
        if self.first_update is None and self.model._n_updates:
            self.first_update = now
        if self.first_update and now > self.first_update + WARM_UP_S:
            self.marks.append((now, self.model.num_timesteps))

    def _on_step(self) -> bool:
        if self.locals["dones"].any():
            self.returns += [float(i["episode"]["r"]) for i in self.locals["infos"] if "episode" in i]
            if len(self.returns) >= self.window and np.mean(self.returns[-self.window :]) >= self.target:
                self.reached = time.time() - STARTED
                return False
        return time.time() - STARTED < self.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["stable_baselines3", "sbx"])
    parser.add_argument("--algorithm", choices=["ppo", "sac"], default="ppo")
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--envs", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--clip", type=float, default=0.2)
    parser.add_argument("--gae-lambda", type=float, default=0.95)
    parser.add_argument("--log-std", type=float, default=-1.0)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--target", type=float, default=float("inf"))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    library = importlib.import_module(args.library)
    env = VecMonitor(EnvPool(args.env, args.envs, args.seed))
    if args.algorithm == "sac":  # one gradient step for each environment step, 32 to a compiled call
        shape = {"batch_size": 256, "policy_kwargs": {"net_arch": [256, 256]}, "learning_starts": 1000}
        model = library.SAC(
            "MlpPolicy", env, train_freq=32, gradient_steps=32 * args.envs, seed=args.seed, device="cpu", **shape
        )
    else:
        torch.set_num_threads(1)  # faster than the default for networks this small
        model = library.PPO(
            "MlpPolicy",
            VecNormalize(env),
            n_steps=STEPS_PER_UPDATE // args.envs,
            n_epochs=4,
            batch_size=1024,
            learning_rate=args.learning_rate,
            clip_range=args.clip,
            gae_lambda=args.gae_lambda,
            policy_kwargs={"net_arch": {"pi": [64, 64], "vf": [64, 64]}, "log_std_init": args.log_std},
            seed=args.seed,
            device="cpu",
        )

    watch = Stopwatch(args.seconds, args.target, window=max(20, args.envs))
    model.learn(10**9, callback=watch)
    result = {"seconds_to_target": watch.reached, "env_steps": model.num_timesteps}
    if len(watch.marks) > 1:
        seconds, steps = np.subtract(watch.marks[-1], watch.marks[0])
        result["steps_per_second"] = steps / seconds
    print(json.dumps(result))


if __name__ == "__main__":
    main()
