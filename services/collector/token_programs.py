"""A language model on the device, with its KV cache, at a few shapes that are compiled up front."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from headrace.agent_config import AgentConfig
from headrace.codec import Array
from headrace.errors import InputError
from headrace.llm import cached
from headrace.llm.model import LanguageModel, Weights

MAX_STEPS = 16
"""Of one call to `decode`."""
_PREFILL_ROWS = 4, 16
_MIN_WIDTH = 48


class Span(NamedTuple):
    """Tokens of one sequence, from position `start` on."""

    cells: Array
    start: int
    tokens: Sequence[int]


class Programs:
    """Making one compiles, and every method blocks."""

    def __init__(self, config: AgentConfig, model: LanguageModel, stops: Sequence[int]) -> None:
        context, batch = config.sampler.context_tokens, config.sampler.batch
        self.cells = _cell_count(config, model)
        self._chunk = 16 if jax.default_backend() == "cpu" else 128
        # Each shape costs time at the start. Only for a large model on a CPU does a close fit save much after that.
        close = jax.default_backend() == "cpu" and not model.small
        self._rows = sorted({math.ceil(batch / share) for share in ((1, 2, 4, 8, 16, 64) if close else (1, 2, 4, 16))})
        narrower = (16 * math.ceil(context / share / 16) for share in ((9, 3, 1.5) if close else (9, 3)))
        self._widths = [*(width for width in narrower if _MIN_WIDTH <= width < context), context]

        weights = {name: jax.ShapeDtypeStruct(shape, model.dtype) for name, shape in model.shapes.items()}
        cache = cached.cache_shapes(model, self.cells + 1)

        @partial(jax.jit, donate_argnums=1)
        def prefill(weights: Weights, *arguments: Any) -> Any:
            return cached.prefill(model.decoder(weights), *arguments)

        @partial(jax.jit, donate_argnums=1)
        def decode(weights: Weights, *arguments: Any) -> Any:
            return cached.decode(model.decoder(weights), stops, *arguments)

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            compiling = {
                (kind, rows, width): threads.submit(program.lower(weights, cache, *inputs(rows, width)).compile)
                for kind, program, inputs, sizes in (
                    ("prefill", prefill, self._prefill_inputs, _PREFILL_ROWS),
                    ("decode", decode, self._decode_inputs, self._rows),
                )
                for rows in sizes
                for width in self._widths
            }
        self._programs = {shape: future.result() for shape, future in compiling.items()}
        self._cache = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), cache)

    def prefill(self, weights: Weights, spans: Sequence[Span]) -> None:
        """In order, so a span may count on cells that an earlier one fills."""
        size, (few, many) = self._chunk, _PREFILL_ROWS
        chunks = [
            Span(cells, start + done, tokens[done : done + size])
            for cells, start, tokens in spans
            for done in range(0, len(tokens), size)
        ]
        done = 0
        while done < len(chunks):
            rows = many if len(chunks) - done > many - few else few
            taken = chunks[done : (done := done + rows)]
            width = _fit(self._widths, max(chunk.start + len(chunk.tokens) for chunk in taken))
            table, tokens, places = inputs = self._prefill_inputs(rows, width)
            for row, chunk in enumerate(taken):
                table[row, : len(chunk.cells)] = chunk.cells[:width]
                tokens[row, : len(chunk.tokens)] = chunk.tokens
                places[row] = chunk.start, len(chunk.tokens)
            self._cache = self._programs["prefill", rows, width](weights, self._cache, *inputs)

    def decode(
        self, weights: Weights, spans: Sequence[Span], noises: Sequence[Array], temperature: float
    ) -> list[tuple[list[int], list[float]]]:
        """The tokens that follow each span's one, at most as many as it has noise, and their log-probabilities."""
        rows = _fit(self._rows, len(spans))
        width = _fit(self._widths, max(span.start + len(noise) for span, noise in zip(spans, noises, strict=True)))
        table, places, uniform, heat = inputs = self._decode_inputs(rows, width)
        for row, (span, noise) in enumerate(zip(spans, noises, strict=True)):
            table[row, : len(span.cells)] = span.cells[:width]
            places[row] = span.tokens[0], span.start, len(noise)
            uniform[: len(noise), row] = noise
        heat[...] = temperature
        self._cache, drawn = self._programs["decode", rows, width](weights, self._cache, *inputs)
        tokens, log_probs = np.asarray(drawn).swapaxes(1, 2)[:, : len(spans)]
        by_row = zip(tokens.astype(np.int32).tolist(), log_probs.tolist(), (tokens >= 0).sum(1).tolist(), strict=True)
        return [(tokens[:count], log_probs[:count]) for tokens, log_probs, count in by_row]

    def _prefill_inputs(self, rows: int, width: int) -> tuple[Array, ...]:
        return tuple(np.zeros((rows, columns), np.int32) for columns in (width, self._chunk, 2))

    def _decode_inputs(self, rows: int, width: int) -> tuple[Array, ...]:
        noise, temperature = np.zeros((MAX_STEPS, rows, 2), np.float32), np.zeros((), np.float32)
        return np.zeros((rows, width), np.int32), np.zeros((rows, 3), np.int32), noise, temperature


def _fit(sizes: Sequence[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)


def _cell_count(config: AgentConfig, model: LanguageModel) -> int:
    """As many as the cap allows, but no more than all the episodes that can be admitted would fill."""
    a, context, settings = model.architecture, config.sampler.context_tokens, config.algorithm
    cell_bytes = 2 * len(a.layers) * a.kv_heads * a.head_width * model.dtype.itemsize
    allowed = int(config.sampler.cache_gb * 1e9 / cell_bytes) - 1
    if allowed < context:
        needed = math.ceil((context + 1) * cell_bytes / 1e6) / 1e3
        raise InputError(f"sampler.cache_gb must be at least {needed:g}, to hold one episode of sampler.context_tokens")
    episodes = (settings.max_staleness + 1) * settings.groups * settings.group_size
    return min(allowed, max(episodes, config.sampler.batch) * context, 2**31 // a.kv_heads - 2)
