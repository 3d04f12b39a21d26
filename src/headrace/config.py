"""A run's config: what every run has, and what a control run adds.

Every key has a flag, and docs/config.md is generated from the descriptions here.
"""

import math
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, SerializeAsAny, model_validator

MIN_AUTO_SEGMENT_STEPS = 16
OUTSIDE_AUTO_ITEMS = 32


def _number(value: Any) -> Any:
    """Lets 1e6 stand for an integer, and stops true from standing for one."""
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            pass
    return value


Int = Annotated[int, BeforeValidator(_number)]
Float = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]


class Section(BaseModel):
    """A table of the config."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants", defer_build=True)


S = TypeVar("S", bound=Section)


def key(default: Any, description: str, **limits: Any) -> Any:
    """A config key with its default, its help, and pydantic's limits (`ge`, `gt`, `le`, `lt`)."""
    return Field(default, description=description, **limits)


def variant(settings: type[S], name: str, **defaults: Any) -> type[S]:
    """The same settings, with other defaults."""
    changed: type[S] = type(name, (settings,), {"__module__": settings.__module__})
    for setting, default in defaults.items():
        changed.model_fields[setting].default = default
    return changed


class Env(Section):
    id: str | None = key(None, "A Gymnasium id, `module:Id`, or `module:factory`.", min_length=1)
    count: Int = key(16, "Slots that each gateway hosts. 0 trains on outside environments alone.", ge=0, le=65536)
    kwargs: dict[str, JsonValue] = key({}, "Arguments for the environment, as `--env.kwargs.NAME VALUE`.")
    max_episode_steps: Int | None = key(None, "A time limit that replaces the environment's own.", ge=1)
    workers: Int | None = key(
        None, "Worker processes for each gateway; 0 steps in the gateway itself. Unset: measured.", ge=0, le=1024
    )
    streams: Int | None = key(None, "Independent streams to divide the slots among. Unset: measured.", ge=1)
    step_timeout: Float = key(60.0, "Seconds after which a silent environment is given up.", gt=0)


class Network(Section):
    hidden: tuple[Annotated[Int, Field(ge=1, le=65536)], ...] = key((64, 64), "Widths of the hidden layers.")
    activation: Literal["tanh", "relu", "elu", "silu"] = key("tanh", "Activation of the hidden layers.")
    layer_norm: bool = key(False, "Normalise each hidden layer before its activation.")
    factory: str | None = key(None, "Your own network, as `module:factory`.")
    normalise: bool = key(True, "Standardise box observations with running statistics.")
    log_std: Float = key(-0.5, "Initial log standard deviation of actions, which span [-1, 1].", ge=-10, le=2)


class Staleness(Section):
    """What the ring needs to know of any algorithm."""

    # A service that only passes an algorithm's own keys along does not have to import it.
    model_config = ConfigDict(extra="allow")

    name: str
    max_staleness: Int = key(
        1, "How many versions old an item may be when trained on. 0 is synchronous.", ge=0, le=1000
    )
    max_drop_share: Float = key(
        0.05, "Share of items that may be dropped as stale before the learner waits for stragglers.", ge=0, lt=1
    )


class Algorithm(Staleness):
    """Each control algorithm's settings extend this."""

    name: str = key("ppo", "`ppo`, `appo`, `sac`, `td3`, `flashsac`, or your own as `module:Class`.")
    batch_steps: Int = key(2048, "Environment steps in one update.", ge=1, le=2**24)
    segment_steps: Int | None = key(
        None, "Steps in one item. Unset: about `batch_steps` / `env.count`, and at least 16.", ge=1
    )


class PPO(Algorithm):
    model_config = ConfigDict(extra="forbid")

    epochs: Int = key(10, "Passes over each batch.", ge=1)
    minibatches: Int = key(8, "Gradient steps in each pass.", ge=1)
    learning_rate: Float = key(5e-4, "Adam's step size.", gt=0)
    anneal_steps: Int | None = key(None, "Lower the learning rate linearly to a tenth over this many steps.", ge=1)
    target_kl: Float | None = key(
        None, "Steer the learning rate to keep each update's KL within a factor of 2 of this.", gt=0
    )
    gamma: Float = key(0.99, "Discount.", ge=0, le=1)
    gae_lambda: Float = key(0.95, "Decay of the advantage trace.", ge=0, le=1)
    clip: Float = key(0.2, "How far the probability ratio may move from 1.", gt=0)
    max_weight: Float = key(2.0, "Cap on PPO's importance weight. APPO's is 1.", ge=1)
    entropy_weight: Float = key(0.0, "Weight of the entropy bonus.", ge=0)
    value_weight: Float = key(0.5, "Weight of the value loss.", ge=0)
    max_grad_norm: Float = key(0.5, "Gradients are scaled down to this norm.", gt=0)

    @model_validator(mode="after")
    def _minibatches_are_equal(self) -> Self:
        if self.batch_steps % self.minibatches:
            raise ValueError(f"minibatches ({self.minibatches}) must divide batch_steps ({self.batch_steps})")
        return self


class Stop(Section):
    """The run ends at the first of these that it reaches. Any given as flags replace all the others."""

    env_steps: Int | None = key(None, "Steps trained on, in all.", ge=1)
    episodes: Int | None = key(None, "Episodes that have finished, in all.", ge=1)
    updates: Int | None = key(None, "Updates, in all.", ge=1)
    seconds: Float | None = key(None, "Wall time since this launch.", gt=0)
    mean_return: Float | None = key(None, "Mean return of the latest max(20, `env.count`) episodes.")


class Eval(Section):
    every_steps: Int | None = key(None, "Evaluate this often, and keep the best checkpoint. Unset: never.", ge=1)
    episodes: Int = key(10, "Episodes in each evaluation.", ge=1, le=1024)
    max_steps: Int = key(100_000, "An evaluation episode counts as it stands after this many steps.", ge=1)


class Checkpoint(Section):
    every_seconds: Float = key(60.0, "Time between checkpoints. One is also saved at the end.", gt=0)
    keep: Int = key(2, "How many of the latest checkpoints to keep.", ge=1)


class Local(Section):
    """Read by `headrace train` alone."""

    port: Int | None = key(
        None, "A loopback port for outside environments. Unset: a free one if `env.count` is 0.", ge=1, le=65535
    )
    http_port: Int | None = key(
        None, "A loopback port for an agent run's OpenAI endpoint. Unset: as for `local.port`.", ge=1, le=65535
    )
    gateways: Int = key(1, "Gateways to start.", ge=1, le=64)
    collectors: Int = key(1, "Collectors to start.", ge=1, le=64)
    buffers: Int = key(1, "Buffers to start.", ge=1, le=64)


class Run(Section):
    seed: Int = key(0, "Seeds the weights, the environments and the actions.", ge=0, lt=2**32)
    run_dir: str | None = key(None, "The run's directory. Unset: a new one under `runs/`.", min_length=1)
    init_from: str | None = key(None, "Start from the weights and normalisers of this run.", min_length=1)
    stop: Stop = Field(default_factory=Stop)
    eval: Eval = Field(default_factory=Eval)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    local: Local = Field(default_factory=Local)


class Config(Run):
    """A control run: tensors in, tensors out."""

    env: Env = Field(default_factory=Env)
    algorithm: SerializeAsAny[Algorithm] = Field(default_factory=PPO)
    network: Network = Field(default_factory=Network)

    FIXED: ClassVar = (
        *("env.id", "algorithm.name", "algorithm.batch_steps", "algorithm.segment_steps"),
        *("algorithm.critic_hidden", "algorithm.atoms", "algorithm.support"),
    )
    """The keys that cannot change when a run resumes, besides those of `WEIGHTS`."""
    WEIGHTS: ClassVar = (
        "network.hidden",
        "network.activation",
        "network.layer_norm",
        "network.factory",
        "network.normalise",
    )
    """The keys that say what the saved weights mean."""

    def resolved(self) -> Self:
        """With the values that must stay as they are when other keys change."""
        algorithm = self.algorithm.model_copy(update={"segment_steps": self.segment_steps})
        return self.model_copy(update={"algorithm": algorithm})

    @property
    def segment_steps(self) -> int:
        """T. Left unset, the longest that lets every hosted slot contribute to each batch."""
        if self.algorithm.segment_steps:
            return self.algorithm.segment_steps
        steps = self.algorithm.batch_steps
        longest = max(steps // (self.env.count or OUTSIDE_AUTO_ITEMS), min(steps, MIN_AUTO_SEGMENT_STEPS))
        divisors = [d for n in range(1, math.isqrt(steps) + 1) if steps % n == 0 for d in (n, steps // n)]
        fitting = [d for d in divisors if MIN_AUTO_SEGMENT_STEPS <= d <= longest]
        return max(fitting) if fitting else min(d for d in divisors if d >= longest)

    @property
    def batch_items(self) -> int:
        """B."""
        return self.algorithm.batch_steps // self.segment_steps

    @property
    def replay_items(self) -> int:
        """How many the replay holds. 0 if each item is trained on once."""
        return math.ceil(getattr(self.algorithm, "replay_steps", 0) / self.segment_steps)

    @property
    def lockstep(self) -> bool:
        """Whether each hosted slot gives exactly one segment to each update, which makes a run reproducible."""
        return self.algorithm.max_staleness == 0 and self.env.count == self.batch_items

    @model_validator(mode="after")
    def _can_make_progress(self) -> Self:
        if self.algorithm.batch_steps % self.segment_steps:
            raise ValueError(
                f"algorithm.segment_steps ({self.segment_steps}) must divide "
                f"algorithm.batch_steps ({self.algorithm.batch_steps})"
            )
        if self.env.id is None and self.env.count:
            raise ValueError("env.id is not set: name an environment, or set env.count to 0 for outside ones")
        if self.env.id is None and self.eval.every_steps:
            raise ValueError("eval.every_steps needs env.id, to have an environment to evaluate in")
        return self
