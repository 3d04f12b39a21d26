"""The config of a run that trains a language model as an agent."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, SerializeAsAny, model_validator

from headrace.config import Float, Int, Run, Section, Staleness, key, variant

MIN_CONTEXT_TOKENS = 32


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Model(Section):
    id: str = key(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A Hugging Face id, a folder, or a model that comes with Headrace (`headrace:calculator`, `headrace:letters`).",
        min_length=1,
    )
    revision: str | None = key(None, "A branch, tag or commit of a Hugging Face id.", min_length=1)
    random_weights: bool = key(False, "Start from random weights. The folder then needs no weights of its own.")
    overrides: dict[str, JsonValue] = key({}, "Replaces keys of the model's config.json, as `--model.overrides.NAME`.")
    lora_rank: Int = key(
        0, "Train adapters of this rank on each layer's matrices. 0 trains every weight.", ge=0, le=1024
    )
    lora_alpha: Float = key(32.0, "An adapter's output is scaled by this over its rank.", gt=0)
    dtype: Literal["auto", "float32", "bfloat16"] = key("auto", "To compute in. `auto`: bfloat16 on an accelerator.")
    attention: Literal["auto", "fused", "plain"] = key("auto", "The learner's. `auto`: fused where the device has it.")
    remat: bool | None = key(None, "Recompute each layer in the backward pass. Unset: if a row would take over 2 GB.")
    template_kwargs: dict[str, JsonValue] = key({}, "Variables for the chat template, such as `enable_thinking`.")


class Sampler(Section):
    temperature: Float = key(1.0, "Of training episodes. Evaluation takes the most likely token.", gt=0)
    turn_tokens: Int = key(256, "The most tokens in one reply.", ge=1)
    context_tokens: Int = key(
        1024, "The most tokens in an episode, with its prompt and observations.", ge=MIN_CONTEXT_TOKENS, le=2**20
    )
    batch: Int = key(64, "The most replies that one decoding step works on.", ge=1, le=4096)
    cache_gb: Float = key(2.0, "The most memory for each collector's KV cache.", gt=0)


class TextEnv(Section):
    id: str | None = key(
        None,
        "`task`, `tools`, a Gymnasium id, an OpenEnv server's URL, or `module:Class`. "
        "Unset: `tools` if there are any, or else `task`.",
        min_length=1,
    )
    count: Int = key(64, "Episodes at once on each gateway. 0 trains on outside environments alone.", ge=0, le=65536)
    kwargs: dict[str, JsonValue] = key({}, "Arguments for the environment, as `--env.kwargs.NAME VALUE`.")
    tools: Annotated[tuple[str, ...], BeforeValidator(_listed)] = key(
        (), "Each is `calculator`, `sandbox`, `module:function`, `mcp:COMMAND`, or an MCP server's URL."
    )
    reward: str | None = key(
        None, "`exact`, `number`, or `module:function`. Unset: the tasks' own verifier, or else `exact`.", min_length=1
    )
    workers: Int = key(0, "Worker processes for each gateway; 0 plays in the gateway itself.", ge=0, le=1024)
    step_timeout: Float = key(60.0, "Seconds after which a silent environment or tool costs its episode.", gt=0)
    group_timeout: Float = key(1800.0, "Seconds after which a group goes with the members that were scored.", gt=0)


class Agent(Section):
    id: str | None = key(
        None, "`model`, `tool`, or `module:Class`. Unset: `tool` if the environment has tools.", min_length=1
    )
    kwargs: dict[str, JsonValue] = key({}, "Arguments for the agent, as `--agent.kwargs.NAME VALUE`.")
    system: str | None = key(None, "A system message to begin with.")
    max_turns: Int = key(16, "The most replies in an episode.", ge=1, le=10_000)


class Tasks(Section):
    source: str | None = key(
        None,
        "A JSONL, CSV, TSV or Parquet file, `reasoning-gym:NAME`, or `module:function`. Unset: a task is only a seed.",
        min_length=1,
    )
    eval_source: str | None = key(None, "The held-out tasks. Unset: a share of `tasks.source`.", min_length=1)
    held_out: Float = key(0.05, "The share of `tasks.source` that is kept for evaluation.", ge=0, le=0.5)
    kwargs: dict[str, JsonValue] = key({}, "Arguments for a generator, as `--tasks.kwargs.NAME VALUE`.")
    prompt_key: str | None = key(None, "The prompt's column. Unset: `prompt`, `question`, `problem` or `messages`.")
    answer_key: str | None = key(None, "The answer's column. Unset: `answer`.")


class GroupAlgorithm(Staleness):
    """Each agent algorithm's settings extend this."""

    name: str = key("grpo", "`grpo`, `dapo`, `dr-grpo`, `gspo`, `rloo`, or your own as `module:Class`.")
    groups: Int = key(8, "Groups in one update.", ge=1, le=65536)
    group_size: Int = key(8, "Episodes of one task.", ge=2, le=1024)
    equal_rewards: Literal["train", "skip", "replace"] = key(
        "skip", "For a group with nothing to tell apart: compute it anyway, leave it out, or play another."
    )
    row_tokens: Int | None = key(
        None,
        "The most tokens that a device takes at a time. Unset: twice `sampler.context_tokens`.",
        ge=MIN_CONTEXT_TOKENS,
    )
    minibatches: Int = key(1, "Optimiser steps in each pass over a batch.", ge=1)
    epochs: Int = key(1, "Passes over each batch.", ge=1)
    learning_rate: Float | None = key(None, "Adam's step size. Unset: 1e-4 with LoRA, and 2e-6 without.", gt=0)
    anneal_updates: Int | None = key(None, "Lower the learning rate linearly to a tenth over this many updates.", ge=1)
    max_grad_norm: Float = key(1.0, "Gradients are scaled down to this norm.", gt=0)
    kl_weight: Float = key(0.0, "Weight of the KL from the model that `model.id` names.", ge=0)


class GRPO(GroupAlgorithm):
    model_config = ConfigDict(extra="forbid")

    advantage: Literal["standardised", "centred", "leave_one_out"] = key(
        "standardised", "How a reward is set against the rest of its group."
    )
    average: Literal["token", "episode", "constant"] = key(
        "token", "Divide by the batch's sampled tokens, by each episode's, or by `sampler.turn_tokens` an episode."
    )
    ratio: Literal["token", "sequence"] = key(
        "token", "Whether a ratio is a token's, or its sequence's geometric mean."
    )
    clip_low: Float = key(0.2, "How far the ratio may fall below 1.", gt=0, le=1)
    clip_high: Float = key(0.28, "How far the ratio may rise above 1.", gt=0)
    importance: Literal["truncated", "masked", "off"] = key(
        "truncated", "The weight that makes up for staleness. `off` treats every token as fresh."
    )
    max_weight: Float = key(2.0, "`truncated` caps the weight here; `masked` keeps it within this factor of 1.", ge=1)
    max_shift: Float = key(0.2, "With one optimiser step, masks a token whose probability has moved this far.", gt=0)
    overlong_share: Float = key(
        0.0, "A reply loses up to 1 of reward over this last share of `sampler.turn_tokens`.", ge=0, le=1
    )


DAPO = variant(GRPO, "DAPO", equal_rewards="replace", overlong_share=0.2)
DrGRPO = variant(GRPO, "DrGRPO", advantage="centred", average="constant")
# With one optimiser step a batch, its ratio would always be 1.
GSPO = variant(GRPO, "GSPO", minibatches=2, ratio="sequence", average="episode", clip_low=3e-4, clip_high=4e-4)
RLOO = variant(GRPO, "RLOO", advantage="leave_one_out", average="constant")


class AgentConfig(Run):
    """An agent run: chat messages in, replies out."""

    model: Model = Field(default_factory=Model)
    sampler: Sampler = Field(default_factory=Sampler)
    env: TextEnv = Field(default_factory=TextEnv)
    agent: Agent = Field(default_factory=Agent)
    tasks: Tasks = Field(default_factory=Tasks)
    algorithm: SerializeAsAny[GroupAlgorithm] = Field(default_factory=GRPO)

    FIXED: ClassVar = "algorithm.name", "tasks.held_out"
    WEIGHTS: ClassVar = (
        *("model.id", "model.revision", "model.random_weights", "model.overrides"),
        *("model.lora_rank", "model.lora_alpha"),
    )

    def resolved(self) -> Self:
        """With local paths made absolute, so that the run can be resumed or scored from anywhere."""
        changes = {}
        for section, keys in ("model", ["id"]), ("tasks", ["source", "eval_source"]):
            table = getattr(self, section)
            paths = {name: Path(value).expanduser() for name in keys if (value := getattr(table, name))}
            found = {name: str(path.absolute()) for name, path in paths.items() if path.exists()}
            changes[section] = table.model_copy(update=found)
        return self.model_copy(update=changes)

    @property
    def batch_items(self) -> int:
        """B."""
        return self.algorithm.groups

    @property
    def row_tokens(self) -> int:
        return self.algorithm.row_tokens or 2 * self.sampler.context_tokens

    @model_validator(mode="after")
    def _can_make_progress(self) -> Self:
        if self.row_tokens < self.sampler.context_tokens:
            raise ValueError(
                f"algorithm.row_tokens ({self.row_tokens}) must hold a whole episode: "
                f"sampler.context_tokens is {self.sampler.context_tokens}"
            )
        if self.algorithm.minibatches > self.algorithm.groups:
            raise ValueError("algorithm.minibatches cannot be more than algorithm.groups")
        if self.model.random_weights and self.model.lora_rank:
            raise ValueError("model.random_weights needs every weight to be trained: set model.lora_rank to 0")
        hosts = self.env.count or self.eval.every_steps
        if hosts and self.env.id in (None, "task", "tools") and not self.tasks.source:
            raise ValueError("tasks.source is not set: name your tasks or an env.id, or set env.count to 0")
        return self
