"""The sampler's two programs, over a KV cache that is a pool of cells.

A cell holds one token's keys and values. Row r of a *table* [R, S] lists the cells of one sequence in order, so
sequences can share cells, and grow without moving. Cell 0 takes whatever padding writes.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from headrace.llm.decoder import Decoder
from headrace.llm.model import LanguageModel
from headrace.llm.packed import weigh

Cache = list[tuple[jax.Array, jax.Array]]
_BLOCK = 256


def cache_shapes(model: LanguageModel, cells: int) -> list[tuple[jax.ShapeDtypeStruct, ...]]:
    """For each layer, its keys and its values: [K cells, D], head by head."""
    a = model.architecture
    return [(jax.ShapeDtypeStruct((a.kv_heads * cells, a.head_width), model.dtype),) * 2] * len(a.layers)


def _attend(
    table: jax.Array,
    positions: jax.Array,
    live: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    window: int | None,
    cache: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Writes before it reads, so one row may attend to what another row of the same call has brought."""
    kv_heads, width = key.shape[2], table.shape[1]
    heads = jnp.arange(kv_heads) * (len(cache[0]) // kv_heads)
    written = jnp.where(live, jnp.take_along_axis(table, positions, axis=1, mode="clip"), 0)[..., None] + heads
    keys, values = (
        old.at[written].set(new, mode="promise_in_bounds") for old, new in zip(cache, (key, value), strict=True)
    )
    read = table[:, None, :] + heads[:, None]
    behind = positions[:, None, :, None] - jnp.arange(width)
    visible = (behind >= 0) & (behind < (window or width))
    seen = (jnp.take(array, read, axis=0, mode="clip") for array in (keys, values))
    return weigh(query, next(seen), next(seen), visible), (keys, values)


def prefill(decoder: Decoder, cache: Cache, table: jax.Array, tokens: jax.Array, spans: jax.Array) -> Cache:
    """Caches tokens [R, T]. `spans` [R, 2] has the position of each row's first token, and how many are real."""
    offsets = jnp.arange(tokens.shape[1])
    positions = spans[:, :1] + offsets
    return decoder(tokens, positions, Partial(_attend, table, positions, offsets < spans[:, 1:]), cache)[1]


def decode(
    decoder: Decoder,
    stops: Sequence[int],
    cache: Cache,
    table: jax.Array,
    rows: jax.Array,
    noise: jax.Array,
    temperature: jax.Array,
) -> tuple[Cache, jax.Array]:
    """Samples until every row has drawn a stop token, or as many tokens as it may.

    `rows` [R, 3] has each row's last token, that token's position, and how many it may draw: at most N, for
    `noise` [N, R, 2]. Returns float32 [2, N, R]: the tokens, or -1 past a row's end, and their log-probabilities.
    """
    Carry = tuple[jax.Array, jax.Array, jax.Array, Cache, jax.Array]

    def advance(carry: Carry) -> Carry:
        step, last, live, cache, drawn = carry
        positions = rows[:, 1:2] + step
        hidden, cache = decoder(last[:, None], positions, Partial(_attend, table, positions, live[:, None]), cache)
        token, log_prob = draw(decoder.logits(hidden), noise[step], temperature)
        drawn = drawn.at[:, step].set(jnp.stack([jnp.where(live, token, -1), log_prob]))
        live &= (step + 1 < rows[:, 2]) & ~jnp.isin(token, jnp.array(stops))
        return step + 1, token, live, cache, drawn

    start = jnp.int32(0), rows[:, 0], rows[:, 2] > 0, cache, jnp.full((2, *noise.shape[:2]), -1.0, jnp.float32)
    return jax.lax.while_loop(lambda carry: carry[2].any(), advance, start)[3:]


def draw(logits: jax.Array, noise: jax.Array, temperature: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A token from softmax(logits / temperature) for each row, and its log-probability. 0 takes the likeliest.

    It picks a block of the vocabulary and then a token in that, each by inverting a distribution function with one
    number of `noise` [R, 2]. That needs no random number, and no running sum, for each token of the vocabulary.
    """
    rows, vocabulary = logits.shape
    scaled = (logits - logits.max(1, keepdims=True)) / jnp.where(temperature > 0, temperature, 1)
    size = min(_BLOCK, int(vocabulary**0.5))
    blocks = jnp.pad(jnp.exp(scaled), [(0, 0), (0, -vocabulary % size)]).reshape(rows, -1, size)
    totals = blocks.sum(2)

    def sample() -> jax.Array:
        block = _invert(totals, noise[:, 0])
        return block * size + _invert(blocks[jnp.arange(rows), block], noise[:, 1])

    token = jax.lax.cond(temperature > 0, sample, lambda: logits.argmax(1))
    return token, scaled[jnp.arange(rows), token] - jnp.log(totals.sum(1))


def _invert(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """The last index with any weight that starts at or below `uniform` of the total, whatever the rounding."""
    sums = jnp.cumsum(weights, axis=1)
    begun = (sums - weights <= uniform[:, None] * sums[:, -1:]) & (weights > 0)
    return jnp.where(begun, jnp.arange(weights.shape[1]), 0).max(1)
