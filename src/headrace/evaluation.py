"""Scoring a trained policy in its environment."""

from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import pstdev
from typing import Any

from headrace import envs
from headrace.episodes import FirstEpisodes, score
from headrace.errors import InputError
from headrace.policy import load_policy

_MAX_SLOTS = 32


def evaluate(
    run: str | Path, *, episodes: int = 20, seed: int = 0, best: bool = False, env_id: str | None = None
) -> dict[str, Any]:
    """Plays whole episodes with the most likely actions. `env_id` stands in for the run's environment.

    Returns `mean_return`, `std_return`, `mean_length`, `episodes`, `updates`, and `success_rate` if
    the task has one.
    """
    if episodes < 1 or seed < 0:
        raise InputError("episodes must be at least 1, and seed at least 0")
    policy = load_policy(run, best=best)
    env = policy.config.env
    factory = envs.factory_of(env.model_copy(update={"id": env_id, "kwargs": {}}) if env_id else env)
    width = -(-episodes // -(-episodes // _MAX_SLOTS))
    played = []
    with closing(envs.slots(factory, width, envs.usable_cores())) as slots:
        policy.spaces.require_same(slots.spaces)
        for first in range(0, episodes, width):
            tally = FirstEpisodes(width, policy.config.eval.max_steps)
            observation = envs.blamed(partial(slots.reset, envs.seeds(seed, first, width, evaluation=True)))
            while not tally.complete:
                step = envs.blamed(partial(slots.step, policy.act(observation))).conformed(slots.spaces)
                tally.add(step)
                observation = step.observation
            played += tally.episodes()[: episodes - first]
    spread = pstdev(episode.total_reward for episode in played)
    return score(played) | {"std_return": spread, "episodes": episodes, "updates": policy.updates}
