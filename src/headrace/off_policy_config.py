"""The settings of the algorithms that learn from a replay."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from headrace.config import Algorithm, Float, Int, key, variant


class Replayed(Algorithm):
    """What the learner needs to know of any such algorithm. Each update adds `batch_steps` to the replay."""

    replay_steps: Int = key(1_000_000, "The latest steps that the replay holds.", ge=1, le=2**31)
    start_steps: Int = key(2048, "Actions are random, and nothing is learned, until the replay has this many.", ge=0)
    gradient_steps: Int = key(64, "In each update. Over `batch_steps`, this is the update-to-data ratio.", ge=1)
    sample_size: Int = key(256, "Transitions in each gradient step.", ge=2)
    n_step: Int = key(1, "Steps of reward in a transition, or fewer at the end of a segment.", ge=1, le=64)
    gamma: Float = key(0.99, "Discount.", ge=0, le=1)

    @model_validator(mode="after")
    def _can_start(self) -> Self:
        if self.replay_steps < max(self.start_steps, self.batch_steps):
            raise ValueError("replay_steps must be at least start_steps and batch_steps")
        return self


class OffPolicy(Replayed):
    model_config = ConfigDict(extra="forbid")

    critic_hidden: tuple[Annotated[Int, Field(ge=1, le=65536)], ...] = key((256, 256), "The critics' `network.hidden`.")
    critics: Literal["lower", "mean"] = key(
        "lower", "Follow the lower of the two critics; or give each its own target, and the actor their mean."
    )
    atoms: Int = key(51, "Returns that a critic tells apart. With 1 it predicts only their mean.", ge=1, le=1024)
    support: Float = key(5.0, "The largest scaled return.", gt=0)
    reward_scale: Float | None = key(None, "Multiplies rewards. Unset: so that the returns seen fit `support`.", gt=0)
    actor_every: Int = key(2, "Gradient steps of the critics for each of the actor.", ge=1)
    tau: Float = key(0.01, "How far the target critics move at each gradient step.", gt=0, le=1)
    learning_rate: Float = key(1e-3, "Adam's step size.", gt=0)
    weight_decay: Float = key(0.0, "AdamW's.", ge=0)

    @model_validator(mode="after")
    def _rounds_are_whole(self) -> Self:
        if self.gradient_steps % self.actor_every:
            raise ValueError(f"actor_every ({self.actor_every}) must divide gradient_steps ({self.gradient_steps})")
        return self


class SAC(OffPolicy):
    temperature: Float = key(0.01, "The first weight of the entropy bonus.", gt=0)
    target_entropy: Float = key(-0.5, "For each dimension of the action. The temperature moves to hold it.", lt=0.69)


class TD3(OffPolicy):
    least_noise: Float = key(0.1, "The least standard deviation that an episode explores with.", ge=0)
    most_noise: Float = key(0.4, "The most.", ge=0)
    target_noise: Float = key(0.2, "The standard deviation of the noise on a target's action.", ge=0)
    target_noise_clip: Float = key(0.5, "The most of that noise.", ge=0)


FlashSAC = variant(SAC, "FlashSAC", target_entropy=-0.478, atoms=101)
