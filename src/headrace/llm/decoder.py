"""One decoder for Llama, Qwen2, Qwen3 and Gemma 3.

Weights have Hugging Face's names, without the `model.` in front. A layer's matrices are [in, out], the
transpose of what is in the files, which a CPU multiplies faster. The residual stream is always float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx

from headrace.llm.architecture import Architecture, Rope

Source: TypeAlias = Callable[[str, tuple[int, ...]], Any]
"""(name, shape) -> that weight."""

Attend: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array, int | None, Any], tuple[jax.Array, Any]]
"""(scaled queries [R, T, H, D], keys and values [R, T, K, D], window, the layer's cache) -> ([R, T, H, D], cache).

It must be a `jax.tree_util.Partial`.
"""


@dataclass(frozen=True)
class Build:
    """An architecture, and how it is run."""

    architecture: Architecture
    dtype: Any
    lora_rank: int = 0
    lora_scale: float = 0.0


def _within(source: Source, prefix: str) -> Source:
    return lambda name, shape: source(f"{prefix}.{name}", shape)


class Linear(nnx.Module):
    """x W + b + scale x A B, where the last term is the adapter of Hu et al. (2021)."""

    def __init__(self, build: Build, source: Source, inputs: int, outputs: int, bias: bool) -> None:
        self.dtype, self.scale, rank = build.dtype, build.lora_scale, build.lora_rank
        self.weight = nnx.Param(source("weight", (inputs, outputs)))
        self.bias = nnx.Param(source("bias", (outputs,))) if bias else None
        self.lora_a = nnx.LoRAParam(source("lora_a", (inputs, rank))) if rank else None
        self.lora_b = nnx.LoRAParam(source("lora_b", (rank, outputs))) if rank else None

    def __call__(self, x: jax.Array) -> jax.Array:
        def times(x: jax.Array, matrix: nnx.Param[jax.Array]) -> jax.Array:
            return x.astype(self.dtype) @ matrix[...].astype(self.dtype)

        y = times(x, self.weight)
        if self.bias is not None:
            y += self.bias[...].astype(self.dtype)
        if self.lora_a is not None and self.lora_b is not None:
            y += times(self.scale * times(x, self.lora_a), self.lora_b)
        return y


class Norm(nnx.Module):
    """x / rms(x) times the weight, in float32."""

    def __init__(self, architecture: Architecture, source: Source, width: int) -> None:
        self.epsilon, self.offset = architecture.norm_epsilon, float(architecture.gemma)
        self.weight = nnx.Param(source("weight", (width,)))

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        inverse = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        gain: jax.Array = self.offset + self.weight[...].astype(jnp.float32)
        return x * inverse * gain


class Layer(nnx.Module):
    def __init__(self, build: Build, source: Source, window: int | None) -> None:
        self.build, self.window = build, window
        a = build.architecture

        def linear(name: str, inputs: int, outputs: int, bias: bool) -> Linear:
            return Linear(build, _within(source, name), inputs, outputs, bias)

        def norm(name: str, width: int = a.width) -> Norm:
            return Norm(a, _within(source, name), width)

        self.query = linear("self_attn.q_proj", a.width, a.heads * a.head_width, a.qkv_bias)
        self.key = linear("self_attn.k_proj", a.width, a.kv_heads * a.head_width, a.qkv_bias)
        self.value = linear("self_attn.v_proj", a.width, a.kv_heads * a.head_width, a.qkv_bias)
        self.output = linear("self_attn.o_proj", a.heads * a.head_width, a.width, a.output_bias)
        self.gate = linear("mlp.gate_proj", a.width, a.mlp_width, a.mlp_bias)
        self.up = linear("mlp.up_proj", a.width, a.mlp_width, a.mlp_bias)
        self.down = linear("mlp.down_proj", a.mlp_width, a.width, a.mlp_bias)
        self.before_attention = norm("input_layernorm")
        self.before_mlp = norm("pre_feedforward_layernorm" if a.gemma else "post_attention_layernorm")
        if a.qk_norm:
            self.query_norm = norm("self_attn.q_norm", a.head_width)
            self.key_norm = norm("self_attn.k_norm", a.head_width)
        if a.gemma:
            self.after_attention, self.after_mlp = norm("post_attention_layernorm"), norm("post_feedforward_layernorm")

    def __call__(self, x: jax.Array, turn: jax.Array, attend: Attend, cache: Any) -> tuple[jax.Array, Any]:
        """x is [R T, width], and `turn` is what `_turn` gives."""
        a, dtype = self.build.architecture, self.build.dtype
        normed, heads = self.before_attention(x), (*turn.shape[1:3], -1, a.head_width)
        query, key, value = (linear(normed).reshape(heads) for linear in (self.query, self.key, self.value))
        if a.qk_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        query, key = (_rotate(query, turn) * a.query_scale).astype(dtype), _rotate(key, turn).astype(dtype)
        attended, cache = attend(query, key, value, self.window, cache)
        update = self.output(attended.reshape(len(x), -1))
        x += self.after_attention(update) if a.gemma else update
        normed, activate = self.before_mlp(x), jax.nn.silu if a.activation == "silu" else jax.nn.gelu
        update = self.down(activate(self.gate(normed)) * self.up(normed))
        return x + (self.after_mlp(update) if a.gemma else update), cache


# Layers are alike, so under `jit` they are traced once. They are not stacked for a `scan`, which would copy each
# layer's weights at each use: on a CPU that doubles the time of a decoding step.
_run_layer = jax.jit(Layer.__call__)
_rerun_layer = jax.jit(jax.checkpoint(Layer.__call__))


class Decoder(nnx.Module):
    def __init__(self, build: Build, source: Source) -> None:
        self.build, a = build, build.architecture
        self.embedding = nnx.Param(source("embed_tokens.weight", (a.vocabulary, a.width)))
        layers = (Layer(build, _within(source, f"layers.{i}"), reach.window) for i, reach in enumerate(a.layers))
        self.layers = nnx.List(layers)
        self.norm = Norm(a, _within(source, "norm"), a.width)
        self.untied_head = None if a.tied else nnx.Param(source("lm_head.weight", (a.vocabulary, a.width)))

    def __call__(
        self, tokens: jax.Array, positions: jax.Array, attend: Attend, caches: Any = None, remat: bool = False
    ) -> tuple[jax.Array, list[Any]]:
        """For tokens and positions [R, T]: the last hidden states [R T, width], and each layer's cache."""
        a = self.build.architecture
        x = self.embedding[...][tokens.ravel()].astype(jnp.float32) * (a.width**0.5 if a.gemma else 1)
        turns = {rope: _turn(rope, positions) for rope in dict.fromkeys(reach.rope for reach in a.layers)}
        run, updated = _rerun_layer if remat else _run_layer, []
        for layer, reach, cache in zip(self.layers, a.layers, caches or [None] * len(a.layers), strict=True):
            x, cache = run(layer, x, turns[reach.rope], attend, cache)
            updated.append(cache)
        return self.norm(x), updated

    @property
    def head(self) -> jax.Array:
        return jnp.asarray((self.embedding if self.untied_head is None else self.untied_head)[...])

    def logits(self, hidden: jax.Array) -> jax.Array:
        return logits(self.build, self.head, hidden)


def logits(build: Build, head: jax.Array, hidden: jax.Array) -> jax.Array:
    """[vocabulary, width] and [N, width] -> float32 [N, vocabulary]."""
    (hidden, head), cap = (x.astype(build.dtype) for x in (hidden, head)), build.architecture.logit_cap
    # With the large matrix on the left, a CPU need not repack it.
    products: jax.Array = jnp.matmul(head, jax.lax.optimization_barrier(hidden.T), preferred_element_type=jnp.float32)
    products = jax.lax.optimization_barrier(products).T
    return cap * jnp.tanh(products / cap) if cap else products


def _turn(rope: Rope, positions: jax.Array) -> jax.Array:
    """The cosine and sine of each position's angles: [2, R, T, 1, D / 2]."""
    angles = positions[..., None, None] * jnp.array(rope.frequencies, jnp.float32)
    return rope.gain * jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def _rotate(x: jax.Array, turn: jax.Array) -> jax.Array:
    (first, second), (cos, sin) = jnp.split(x, 2, axis=-1), turn
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
