"""Scoring a trained policy in its environment."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import pstdev
from typing import Any, cast

import gymnasium as gym

from headrace import checkpoints, configure, envs
from headrace.agent_config import AgentConfig
from headrace.codec import Arrays
from headrace.config import Config, Env
from headrace.envs.gymnasium_slots import GymnasiumSlots
from headrace.episodes import FirstEpisodes, score
from headrace.errors import InputError, needs_extra
from headrace.policy import Policy
from headrace.realtime.robot import make_robot
from headrace.realtime_config import RealtimeConfig
from headrace.run_dir import RunDir
from headrace.v1.play_pb2 import Episode

_CONTROL_EPISODES, _ROBOT_EPISODES, _MAX_SLOTS, _MAX_BATCHED_SLOTS = 20, 200, 32, 256


def evaluate(
    run: str | Path,
    *,
    episodes: int | None = None,
    seed: int = 0,
    best: bool = False,
    env_id: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    video: bool = False,
    tasks: str | None = None,
    base: bool = False,
) -> dict[str, Any]:
    """Plays whole episodes with the most likely actions: by default 20 for control, and otherwise up to 200.

    `env_id` stands in for the run's environment, and `env_kwargs` go on top of its arguments, where None unsets one.
    `backend` is a robot task's physics. `video` films the first episode. For an agent, `tasks` stands in for its
    held-out tasks, and `base` scores the model that the run started from, as it does a real-time run's frozen policy.

    Returns `mean_return`, `std_return`, `mean_length`, `episodes` and `updates`; the task's `success_rate` and
    `measures`, if it has them; `diverged_episodes`, and an agent's `unscored`, if any; and the `video`'s path.
    """
    if (episodes is not None and episodes < 1) or not 0 <= seed < 2**32:
        raise InputError("episodes must be at least 1, and seed from 0 to 2^32 - 1")
    if video:
        with needs_extra("deploy"):
            from headrace.video import choose_gl
        choose_gl()  # first, since the run's own code may import MuJoCo
    run_dir, checkpoint = RunDir.checkpoint_of(run, best)
    kwargs = dict(env_kwargs or {}) | ({} if backend is None else {"backend": backend})
    film = run_dir.path / "eval.mp4" if video else None
    config = run_dir.config()
    if (video or backend) and not isinstance(config, Config):
        raise InputError("only a control run has a video, and a backend")
    if tasks and not isinstance(config, AgentConfig):
        raise InputError("only an agent run has tasks")
    if isinstance(config, AgentConfig):
        from headrace.agent_evaluation import play_held_out

        changes = ({"env.id": env_id} if env_id else {}) | ({"tasks.eval_source": tasks} if tasks else {})
        changed = cast(AgentConfig, configure.build(configure.to_keys(config) | changes))
        env = changed.env.model_copy(update={"kwargs": _on_top(changed.env.kwargs, kwargs)})
        start = RunDir.checkpoint_of(config.init_from)[1] if base and config.init_from else None
        source = start if base else checkpoint
        weights = checkpoints.load_weights(source) if source else None
        played = play_held_out(changed.model_copy(update={"env": env}), weights, episodes, seed)
        updates = 0 if base else int(checkpoints.load_notes(checkpoint).progress["updates"])
    elif isinstance(config, RealtimeConfig):
        from headrace.chunks.evaluation import play_checkpoint

        robot = make_robot(env_id or config.env.id, _on_top({} if env_id else config.env.kwargs, kwargs))
        seeds = envs.seeds(seed, 0, episodes or _ROBOT_EPISODES, evaluation=True)
        played = play_checkpoint(config, checkpoint, robot, seeds, base)
        updates = 0 if base else int(checkpoints.load_notes(checkpoint).progress["updates"])
    elif base:
        raise InputError("only an agent run or a real-time run has a base")
    else:
        kwargs = _on_top({} if env_id else config.env.kwargs, kwargs)
        settings = config.env.model_copy(update={"id": env_id or config.env.id, "kwargs": kwargs})
        policy = Policy.load(config, checkpoint)
        played, updates = _play_control(policy, settings, episodes or _CONTROL_EPISODES, seed, film), policy.updates
    returns = [episode.total_reward for episode in played if not episode.cause]
    scores = score(played) | {"std_return": pstdev(returns), "episodes": len(returns), "updates": updates}
    if_any = {
        "unscored": len(played) - len(returns),
        "diverged_episodes": sum(episode.diverged for episode in played),
        "video": film and str(film),
    }
    return scores | {name: value for name, value in if_any.items() if value}


def _on_top(kwargs: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`rewards` replaces the run's `rewards.pose` too."""
    kept = {name: value for name, value in kwargs.items() if not {name, name.partition(".")[0]} & changes.keys()}
    return kept | {name: value for name, value in changes.items() if value is not None}


def _play_control(policy: Policy, settings: Env, episodes: int, seed: int, film: Path | None) -> list[Episode]:
    camera = None
    if film:  # made first, so that it is the one to explain a failure of OpenGL
        from headrace.video import Filmed

        drawing = settings.model_copy(update={"kwargs": settings.kwargs | {"render_mode": "rgb_array"}})
        camera = Filmed(partial(_make, drawing), film)
    made = [_make(settings)]
    most = _MAX_BATCHED_SLOTS if isinstance(made[0], envs.Batchable) else _MAX_SLOTS
    width, played = -(-episodes // -(-episodes // most)), []
    with closing(envs.slots(lambda: made.pop() if made else _make(settings), width, envs.usable_cores())) as slots:
        filmed = _play_alone(policy, camera, seed, width) if camera else None
        for first in range(0, episodes, width):
            seeds = envs.seeds(seed, first, width, evaluation=True)
            played += _play(policy, policy.act, slots, seeds)[: episodes - first]
    if camera and filmed:  # it replaces its twin, which differs if the seed does not determine the environment
        filmed.measures.update({name: value for name, value in camera.last_info.items() if name in played[0].measures})
        played[0] = filmed
    return played


def _make(settings: Env) -> gym.Env[Any, Any]:
    try:
        return envs.factory_of(settings)()
    except InputError as error:
        if isinstance(error.__cause__, TypeError) and "unexpected keyword argument 'backend'" in str(error):
            raise InputError(f"{settings.id} has no backends to choose from: only a robot task has") from None
        raise


def _play_alone(policy: Policy, env: gym.Env[Any, Any], seed: int, width: int) -> Episode:
    """The first episode of a batch of `width`, in an environment of its own, since batched physics draws nothing."""

    def act(observation: Arrays) -> Arrays:
        """A batch of another size would round differently, and a video would change the score."""
        return policy.act({key: array.repeat(width, axis=0) for key, array in observation.items()})

    with closing(GymnasiumSlots(lambda _: env, 1)) as slots:
        return _play(policy, act, slots, envs.seeds(seed, 0, 1, evaluation=True))[0]


def _play(policy: Policy, act: Callable[[Arrays], Arrays], slots: envs.Slots, seeds: list[int]) -> list[Episode]:
    """An episode in each slot."""
    policy.spaces.require_same(slots.spaces)
    tally = FirstEpisodes(len(seeds), policy.config.eval.max_steps)
    observation = envs.blamed(partial(slots.reset, seeds))
    while not tally.complete:
        step = envs.blamed(partial(slots.step, act(observation))).conformed(slots.spaces)
        tally.add(step)
        observation = step.observation
    return tally.episodes()
