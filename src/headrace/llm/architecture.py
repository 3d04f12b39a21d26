"""What a config.json says about a decoder."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace.agent_config import Model
from headrace.errors import InputError, one_line
from headrace.llm import folder

# What each family assumes where its file is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {"max_window_layers": 28, "sliding_window": 4096},
    "qwen3": {"max_window_layers": 28, "sliding_window": 4096, "head_dim": 128},
    "gemma3_text": {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
}
_ACTIVATIONS = "silu", "gelu_pytorch_tanh"
_UNSUPPORTED = "quantization_config", "attn_logit_softcapping", "use_bidirectional_attention"


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # radians for each position
    gain: float = 1.0


class Reach(NamedTuple):
    """How one layer attends."""

    window: int | None  # tokens, the current one included
    rope: Rope


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_width: int
    layers: tuple[Reach, ...]
    max_positions: float
    norm_epsilon: float
    query_scale: float
    activation: str
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    gemma: bool
    """Embeddings are scaled up, norms add 1 to their weights, and each sub-layer's output is normalised too."""
    tied: bool
    logit_cap: float | None
    initial_std: float


def read_config(model: Model) -> dict[str, Any]:
    """The config.json of the text model, with the overrides."""
    config = folder.read_json(folder.locate(model) / "config.json")
    if config.get("model_type") == "gemma3":  # the larger ones come with an image encoder, which is left out
        ends = {"eos_token_id": config["eos_token_id"]} if "eos_token_id" in config else {}
        text = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
        config = config.get("text_config", {}) | ends | text
    return config | model.overrides


def read(model: Model) -> Architecture:
    config = read_config(model)
    if (family := config.get("model_type")) not in list(_DEFAULTS):
        raise InputError(f"model.id: the model type {family!r} is not supported, only {', '.join(_DEFAULTS)}")
    if feature := next((name for name in _UNSUPPORTED if config.get(name)), None):
        raise InputError(f"model.id: a model with {feature} is not supported")
    try:
        return _architecture(family, _DEFAULTS[family] | {k: v for k, v in config.items() if v is not None})
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise InputError(f"model.id: its config.json lacks a key, or has a bad one: {one_line(error)}") from None


def _architecture(family: str, config: dict[str, Any]) -> Architecture:
    gemma, heads = family == "gemma3_text", int(config["num_attention_heads"])
    head_width = int(config.get("head_dim") or config["hidden_size"] // heads)
    kv_heads = int(config.get("num_key_value_heads", heads))
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    if (activation := config.get("hidden_activation", config.get("hidden_act", "silu"))) not in _ACTIVATIONS:
        raise InputError(f"model.id: the activation {activation!r} is not supported")
    bias = bool(config.get("attention_bias")) and family != "qwen2"
    return Architecture(
        vocabulary=int(config["vocab_size"]),
        width=int(config["hidden_size"]),
        mlp_width=int(config["intermediate_size"]),
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        layers=tuple(_reach(config, index, head_width) for index in range(config["num_hidden_layers"])),
        max_positions=config.get("max_position_embeddings", math.inf),
        norm_epsilon=float(config.get("rms_norm_eps", 1e-6)),
        query_scale=(config["query_pre_attn_scalar"] if gemma else head_width) ** -0.5,
        activation=activation,
        qkv_bias=bias or family == "qwen2",
        output_bias=bias,
        mlp_bias=bool(config.get("mlp_bias")),
        qk_norm=family in ("qwen3", "gemma3_text"),
        gemma=gemma,
        tied=bool(config.get("tie_word_embeddings")),
        logit_cap=config.get("final_logit_softcapping"),
        initial_std=float(config.get("initializer_range", 0.02)),
    )


def _reach(config: dict[str, Any], layer: int, head_width: int) -> Reach:
    if "layer_types" in config:
        slides = config["layer_types"][layer] == "sliding_attention"
    elif "sliding_window_pattern" in config:
        slides = bool((layer + 1) % config["sliding_window_pattern"])
    else:
        slides = bool(config.get("use_sliding_window")) and layer >= config["max_window_layers"]

    # Older files have `rope_theta` and `rope_scaling`. Newer ones have `rope_parameters`, maybe by kind of layer.
    if slides and "rope_local_base_freq" in config:
        rope = {"rope_theta": config["rope_local_base_freq"]}
    else:
        rope = {"rope_theta": config.get("rope_theta", 1e4)} | config.get("rope_scaling", {})
    newer = config.get("rope_parameters", {})
    rope |= newer.get("sliding_attention" if slides else "full_attention", newer)
    rope.setdefault("original_max_position_embeddings", config.get("max_position_embeddings"))
    return Reach(int(config["sliding_window"]) if slides else None, _rope(rope, head_width))


def _rope(rope: dict[str, Any], head_width: int) -> Rope:
    """Each kind of scaling slows a share of each frequency by `factor`: all of it for slow ones, none for fast."""
    pairs = np.arange(head_width // 2)
    frequencies = float(rope["rope_theta"]) ** (-2 * pairs / head_width)
    factor, trained, gain = rope.get("factor", 1.0), rope["original_max_position_embeddings"], 1.0
    slowed: Any
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            slowed = 0.0
        case "linear":
            slowed = 1.0
        case "llama3":
            turns = trained * frequencies / (2 * math.pi)
            slowed = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1, 0])
        case "yarn":
            turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
            fast, slow = head_width * np.log(trained / (2 * math.pi * turns)) / (2 * math.log(rope["rope_theta"]))
            slowed = np.interp(pairs, [max(math.floor(fast), 0), min(math.ceil(slow), head_width - 1)], [0, 1])
            gain = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
        case kind:
            raise InputError(f"model.id: the rope type {kind!r} is not supported")
    return Rope(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), gain)
