"""The config of a real-time run."""

import math
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, model_validator

from headrace.config import Float, Int, Network, Run, Section, Staleness, key

Weight = Annotated[Float, Field(ge=0)]


class RobotEnv(Section):
    id: str | None = key(None, "A simulated robot, as `module:factory`: see `headrace.realtime.Robot`.", min_length=1)
    count: Int = key(1, "Robots that each gateway hosts. 0 trains on outside ones alone.", ge=0, le=64)
    kwargs: dict[str, JsonValue] = key({}, "Arguments for the environment, as `--env.kwargs.NAME VALUE`.")


class Timing(Section):
    rate_hz: Float = key(30.0, "Frames a second. A robot that declares another rate is refused.", gt=0, le=1000)
    window: Int = key(6, "n: the frames between decisions, which is also the time that a chunk has.", ge=1, le=256)
    episode_seconds: Float = key(30.0, "An episode's time limit.", gt=0, le=3600)
    hold_seconds: Float = key(1.0, "How long a robot holds when it has no chunk, before it stops.", ge=0, le=60)
    clock: Literal["virtual", "wall"] = key("virtual", "Of hosted robots. A virtual one waits for the learner.")
    latency: Int = key(0, "Frames that a chunk takes, on a hosted robot's virtual clock.", ge=0)
    late_share: Float = key(0.0, "A drill: hosted robots treat so many of their chunks as late.", ge=0, le=1)
    synchronous: bool = key(False, "For comparison: hosted robots pause for each chunk. Evaluation never does.")

    def windows(self, seconds: float) -> int:
        return math.ceil(seconds * self.rate_hz / self.window - 1e-9)


class Base(Section):
    id: str = key(
        "",
        "The frozen policy: `module:callable`, an openpi server's `ws://` address, or a folder from `headrace clone`.",
    )
    kwargs: dict[str, JsonValue] = key({}, "With any, or for a class, the callable is called once to make the policy.")
    revision: str | None = key(None, "Tells versions of one id apart. For a folder, it is set to the weights' hash.")
    prompt: str | None = key(None, "Given to the base with each observation.")
    action_mode: Literal["position", "velocity", "delta"] = key("position", "Of its actions. A robot's must match.")


class SmoothRL(Staleness):
    model_config = ConfigDict(extra="forbid")

    name: str = key("smoothrl", "`smoothrl`.")
    bound: tuple[Weight, ...] = key(
        (),
        "The most residual for each part of an action, or one for all. 0 leaves a part alone. Unset: 2% of its range.",
    )
    noise: Weight = key(0.3, "The standard deviation of exploration, in bounds.")
    noise_seconds: Float = key(0.6, "How slowly that changes.", gt=0)
    warm_up_episodes: Int = key(50, "Nothing is learned until there are so many.", ge=0)
    warm_up_steps: Int = key(1000, "Gradient steps that the critics then take alone.", ge=0, le=10**6)
    gradient_steps: Int = key(5, "Of the critics, for each decision after that.", ge=1, le=1000)
    actor_every: Int = key(5, "Of those, for each of the actor and the target critics.", ge=1, le=100)
    sample_size: Int = key(64, "Decisions in each gradient step.", ge=1, le=65536)
    critics: Int = key(2, "A target is the lowest of them, and the actor follows their mean.", ge=1, le=32)
    backup: Literal["one-window", "two-windows"] = key("one-window", "Only the first is exact off-policy.")
    gamma: Float = key(0.99, "Discount, for each frame.", ge=0, le=1)
    tau: Float = key(0.05, "How far the target critics move at each step of the actor.", gt=0, le=1)
    learning_rate: Float = key(1e-3, "The critics' step size.", gt=0)
    actor_learning_rate: Float = key(3e-4, "The actor's.", gt=0)
    anchor: Weight = key(0.1, "Pulls the residual to 0, or to a human's action. Distances are in bounds.")
    smoothness: Weight = key(5.0, "Weight of the penalties on the motion, across the start of a chunk too.")
    smoothness_orders: tuple[Weight, Weight, Weight] = key((0.05, 1.0, 1.0), "Of velocity, acceleration and jerk.")
    smoothing: Weight = key(800.0, "How firmly each residual is made to continue the last. 0 leaves it as it is.")
    image_side: Int = key(48, "If the base gives no token, the residual sees images shrunk to this.", ge=8, le=512)
    gradient: Literal["execution", "all"] = key("execution", "For comparison: `all` includes the committed slots.")
    critic_sees_committed: bool = key(True, "For comparison: without them a critic's state is not Markov.")


class RealtimeConfig(Run):
    """A real-time run: a residual on a frozen chunk policy. An item is one episode, and so is an update."""

    env: RobotEnv = Field(default_factory=RobotEnv)
    timing: Timing = Field(default_factory=Timing)
    base: Base = Field(default_factory=Base)
    network: Network = Field(default_factory=Network)
    algorithm: SmoothRL = Field(default_factory=SmoothRL)

    FIXED: ClassVar = ()
    WEIGHTS: ClassVar = (
        *("timing.rate_hz", "timing.window", "base.id", "base.kwargs", "base.revision", "base.prompt"),
        *("base.action_mode", "algorithm.bound", "algorithm.critics", "algorithm.image_side", "algorithm.gradient"),
        "algorithm.critic_sees_committed",
        "algorithm.smoothing",
        "algorithm.smoothness_orders",
        *("network.hidden", "network.activation", "network.layer_norm", "network.factory", "network.normalise"),
    )
    batch_items: ClassVar = 1

    def resolved(self) -> Self:
        """With a folder's path made absolute, so that the run can be resumed or deployed from anywhere."""
        if not (folder := Path(self.base.id).expanduser()).is_dir():
            return self
        return self.model_copy(update={"base": self.base.model_copy(update={"id": str(folder.absolute())})})

    @model_validator(mode="after")
    def _can_make_progress(self) -> Self:
        timing = self.timing
        if not self.base.id:
            raise ValueError("base.id is not set: name the frozen policy that the run is to improve")
        if self.env.id is None and self.env.count:
            raise ValueError("env.id is not set: name a simulated robot, or set env.count to 0 for outside ones")
        if self.eval.every_steps:
            raise ValueError("eval.every_steps does not apply to a real-time run: use headrace eval")
        if timing.clock == "wall" and (timing.latency or timing.synchronous):
            raise ValueError("timing.latency and timing.synchronous need the virtual clock")
        if timing.synchronous and (not self.env.count or self.local.port):
            raise ValueError("timing.synchronous is for hosted robots alone")
        if self.algorithm.bound and not any(self.algorithm.bound):
            raise ValueError("algorithm.bound is all 0, which leaves nothing to learn")
        return self
