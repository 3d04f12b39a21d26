"""Scoring a trained policy in its environment."""

from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import pstdev
from typing import Any, cast

from headrace import checkpoints, configure, envs
from headrace.agent_config import AgentConfig
from headrace.episodes import FirstEpisodes, score
from headrace.errors import InputError
from headrace.policy import Policy
from headrace.run_dir import RunDir
from headrace.v1.play_pb2 import Episode

_CONTROL_EPISODES, _MAX_SLOTS = 20, 32


def evaluate(
    run: str | Path,
    *,
    episodes: int | None = None,
    seed: int = 0,
    best: bool = False,
    env_id: str | None = None,
    tasks: str | None = None,
    base: bool = False,
) -> dict[str, Any]:
    """Plays whole episodes with the most likely actions: by default 20, or for an agent up to 200 held-out tasks.

    `env_id` stands in for the run's environment. For an agent, `tasks` stands in for its held-out tasks, and `base`
    scores the model that the run started from.

    Returns `mean_return`, `std_return`, `mean_length`, `episodes`, `updates`, `success_rate` if the task has one,
    and `unscored` if any of an agent's episodes could not be scored.
    """
    if (episodes is not None and episodes < 1) or not 0 <= seed < 2**32:
        raise InputError("episodes must be at least 1, and seed from 0 to 2^32 - 1")
    run_dir, checkpoint = RunDir.checkpoint_of(run, best)
    if isinstance(config := run_dir.config(), AgentConfig):
        from headrace.agent_evaluation import play_held_out

        changes = ({"env.id": env_id} if env_id else {}) | ({"tasks.eval_source": tasks} if tasks else {})
        changed = cast(AgentConfig, configure.build(configure.to_keys(config) | changes))
        start = RunDir.checkpoint_of(config.init_from)[1] if base and config.init_from else None
        weights = start if base else checkpoint
        played = play_held_out(changed, checkpoints.load_weights(weights) if weights else None, episodes, seed)
    elif tasks or base:
        raise InputError("only an agent run has tasks, and a base model")
    else:
        played = _play_control(Policy(config, checkpoint), episodes or _CONTROL_EPISODES, seed, env_id)
    returns = [episode.total_reward for episode in played if not episode.cause]
    updates = 0 if base else int(checkpoints.load_notes(checkpoint).progress["updates"])
    unscored = {"unscored": len(played) - len(returns)} if len(played) > len(returns) else {}
    return score(played) | {"std_return": pstdev(returns), "episodes": len(returns), "updates": updates} | unscored


def _play_control(policy: Policy, episodes: int, seed: int, env_id: str | None) -> list[Episode]:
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
    return played
