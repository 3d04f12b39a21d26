"""Log-probabilities of sequences that are packed end to end in rows."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from headrace.errors import InputError, one_line
from headrace.llm.decoder import Decoder, logits
from headrace.llm.model import LanguageModel

log = logging.getLogger(__name__)

Kernel: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, int | None], jax.Array]
"""(sequence numbers [R, T], scaled queries [R, T, H, D], keys and values [R, T, K, D], window) -> [R, T, H, D]."""

FUSED_BLOCK = 128
"""A fused kernel needs a row's length to be a multiple of this."""
_QUERY_BLOCK, _MAX_QUERY_BLOCKS = 512, 8
_CHUNK_LOGITS, _MIN_CHUNK = 2**21, 64


def _visible(sequence: jax.Array, start: int, stop: int, window: int | None) -> jax.Array:
    """Which of the first `stop` keys the queries start:stop may see: [R, 1, stop - start, stop]."""
    behind = jnp.arange(start, stop)[:, None] - jnp.arange(stop)
    same = sequence[:, None, start:stop, None] == sequence[:, None, None, :stop]
    return same & (behind >= 0) & (behind < (window or stop))


def weigh(query: jax.Array, key: jax.Array, value: jax.Array, visible: jax.Array) -> jax.Array:
    """softmax(q k) v, for q [R, T, H, D], k and v [R, K, S, D], and `visible` [R, 1, T, S].

    The query heads that share a key head become more rows of one product, so that nothing is repeated.
    """
    (rows, length, _, width), kv_heads = query.shape, key.shape[1]
    grouped = query.transpose(0, 2, 1, 3).reshape(rows, kv_heads, -1, width)
    scores = jnp.einsum("rkqd,rksd->rkqs", grouped, key, preferred_element_type=jnp.float32)
    masked = jnp.where(visible[:, None], scores.reshape(rows, kv_heads, -1, length, key.shape[2]), -1e30)
    shares = jax.nn.softmax(masked).reshape(scores.shape).astype(value.dtype)
    return jnp.einsum("rkqs,rksd->rkqd", shares, value).reshape(rows, -1, length, width).transpose(0, 2, 1, 3)


def plain(sequence: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, window: int | None) -> jax.Array:
    """A long row goes in blocks of queries, which skips most of the masked half, and keeps no T x T array."""
    length, (key, value) = query.shape[1], (key.transpose(0, 2, 1, 3), value.transpose(0, 2, 1, 3))
    size = max(_QUERY_BLOCK, math.ceil(length / _MAX_QUERY_BLOCKS))
    attend, blocks = weigh if length <= size else jax.checkpoint(weigh), []
    for start in range(0, length, size):
        stop = min(start + size, length)
        visible = _visible(sequence, start, stop, window)
        blocks.append(attend(query[:, start:stop], key[:, :, :stop], value[:, :, :stop], visible))
    return jnp.concatenate(blocks, axis=1)


def cudnn(sequence: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, window: int | None) -> jax.Array:
    mask = _visible(sequence, 0, query.shape[1], window)
    return jax.nn.dot_product_attention(query, key, value, mask=mask, scale=1.0, implementation="cudnn")


def splash(
    sequence: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, window: int | None, interpret: bool = False
) -> jax.Array:
    """JAX's kernel for TPUs."""
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu

    _, length, heads, _ = query.shape
    mask = tpu.LocalMask((length, length), (window - 1, 0), 0) if window else tpu.CausalMask((length, length))
    block = math.gcd(length, 4 * FUSED_BLOCK)
    names = "block_q", "block_kv", "block_q_dkv", "block_kv_dkv"
    sizes = tpu.BlockSizes(**dict.fromkeys(names, block), use_fused_bwd_kernel=True)  # type: ignore[arg-type]
    kernel = tpu.make_splash_mha_single_device(
        tpu.MultiHeadMask([mask] * heads), block_sizes=sizes, interpret=interpret
    )
    by_head = (x.transpose(0, 2, 1, 3) for x in (query, key, value))
    attended: Any = jax.vmap(kernel)(*by_head, tpu.SegmentIds(sequence, sequence))
    return jnp.transpose(attended, (0, 2, 1, 3))


def choose_kernel(model: LanguageModel) -> Kernel:
    """Whether a fused kernel fits depends on the chip, its libraries and the heads, so this compiles one to see."""
    wanted, a = model.settings.attention, model.architecture
    fused: Kernel | None = {"gpu": cudnn, "tpu": splash}.get(jax.default_backend())
    reason = "a CPU has none"
    if fused and wanted != "plain":
        query, key = (jnp.ones((1, FUSED_BLOCK, heads, a.head_width), model.dtype) for heads in (a.heads, a.kv_heads))
        sequence = jnp.zeros((1, FUSED_BLOCK), jnp.int32)
        try:
            jax.block_until_ready(jax.jit(jax.grad(lambda x: fused(sequence, query, x, x, None).sum()))(key))
        except Exception as error:
            reason = one_line(error)[:300]
            log.warning("attention is not fused: %s", reason)
        else:
            return fused
    if wanted == "fused":
        raise InputError(f"model.attention: there is no fused kernel here: {reason}")
    return plain


@functools.cache
def _without_cache(kernel: Kernel) -> Callable[..., tuple[jax.Array, None]]:
    return lambda sequence, query, key, value, window, _: (kernel(sequence, query, key, value, window), None)


def hidden_states(
    decoder: Decoder, tokens: jax.Array, positions: jax.Array, kernel: Kernel = plain, remat: bool = False
) -> jax.Array:
    """[R T, width] for tokens [R, T]. A new sequence begins wherever the position is 0."""
    attend = Partial(_without_cache(kernel), jnp.cumsum(positions == 0, axis=1))
    return decoder(tokens, positions, attend, remat=remat)[0]


def log_probs(
    decoder: Decoder, hidden: jax.Array, targets: jax.Array, wanted: jax.Array, temperature: float
) -> jax.Array:
    """log softmax(logits / temperature) at each of N targets, or 0 where that is not wanted.

    With a large vocabulary it takes a chunk of tokens at a time, and recomputes each chunk's logits for the
    gradient. The wanted tokens go first, so the chunks that hold only prompts and observations are skipped.
    """

    def score(head: jax.Array, hidden: jax.Array, targets: jax.Array) -> jax.Array:
        scaled = logits(build, head, hidden) / temperature
        return jnp.take_along_axis(scaled, targets[:, None], axis=1)[:, 0] - jax.nn.logsumexp(scaled, axis=1)

    build, count = decoder.build, len(targets)
    least = _MIN_CHUNK if jax.default_backend() == "cpu" else 8 * _MIN_CHUNK
    most = max(_CHUNK_LOGITS // build.architecture.vocabulary, least)
    size = max(n for n in range(1, min(most, count) + 1) if count % n == 0)
    if size == count:
        return jnp.where(wanted, score(decoder.head, hidden, targets), 0)
    order = jnp.argsort(~wanted).reshape(-1, size)
    scores = _by_chunks(score, decoder.head, hidden[order], targets[order], -(-wanted.sum() // size))
    return jnp.where(wanted, jnp.zeros(count).at[order].set(scores), 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _by_chunks(score: Any, head: jax.Array, hidden: jax.Array, targets: jax.Array, chunks: jax.Array) -> Any:
    """Scores only the first `chunks`. JAX cannot differentiate a loop of unknown length by itself."""

    def add(index: jax.Array, scores: jax.Array) -> jax.Array:
        return scores.at[index].set(score(head, hidden[index], targets[index]))

    return jax.lax.fori_loop(0, chunks, add, jnp.zeros(targets.shape))


def _back_by_chunks(score: Any, inputs: tuple[jax.Array, ...], slopes: jax.Array) -> tuple[Any, ...]:
    head, hidden, targets, chunks = inputs

    def add(index: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        _, back = jax.vjp(lambda *wrt: score(*wrt, targets[index]), head, hidden[index])
        to_head, to_hidden = back(slopes[index])
        return sums[0] + to_head, sums[1].at[index].set(to_hidden)

    return *jax.lax.fori_loop(0, chunks, add, (jnp.zeros_like(head), jnp.zeros_like(hidden))), None, None


_by_chunks.defvjp(lambda score, *inputs: (_by_chunks(score, *inputs), inputs), _back_by_chunks)
