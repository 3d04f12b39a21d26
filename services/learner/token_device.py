"""An agent algorithm on the learner's devices: one program for each length of row, and one for the optimiser."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from headrace import compilation
from headrace.agent_config import AgentConfig
from headrace.algorithms import DATA, Metrics, State
from headrace.algorithms.token_update import Rows, TokenUpdate
from headrace.errors import InputError
from headrace.group import Group
from headrace.llm.model import LanguageModel, Weights
from headrace.services.learner.device import Device, Packed, Portion, if_finite
from headrace.services.learner.progress import Contents

_BYTES_A_WEIGHT = 28  # a gradient, and two versions with Adam's state: at the least
Sums = tuple[Weights, Metrics]


class TokenDevice(Device):
    def __init__(self, config: AgentConfig) -> None:
        self._config, self._model = config, LanguageModel(config.model)
        compilation.choose_cpu_threads(self._model.small)
        super().__init__()
        self._require_memory()
        self._pieces = TokenUpdate(config, self._model, self._mesh.size)
        needs_base = config.model.lora_rank or config.algorithm.kl_weight
        self._frozen = self._model.load_base(config.seed, self._copied) if needs_base else {}
        self._one_step = config.algorithm.epochs * config.algorithm.minibatches == 1

    def compile(self, state: State) -> None:
        pieces, copied, split = self._pieces, self._copied.spec, self._split.spec

        def gradient(trained: Weights, frozen: Weights, rows: Rows, log_old: jax.Array | None) -> Any:
            return jax.lax.psum(pieces.gradient(trained, frozen, rows, log_old), DATA)

        def accumulate(sums: Sums, *arguments: Any) -> Any:
            return jax.tree.map(jnp.add, sums, gradient(*arguments))

        def shaped(like: Any, sharding: Any) -> Any:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), like)

        assess = self._spread(
            lambda trained, frozen, rows: pieces.log_probs(frozen | trained, rows), (copied, copied, split), split
        )
        add = self._spread(accumulate, (copied, copied, copied, split, split), copied, donate_argnums=0)
        step = jax.jit(lambda state, sums: if_finite(state, *pieces.step(state, *sums)), out_shardings=self._copied)
        weights, sums = (state["actor"], self._frozen), None
        with ThreadPoolExecutor() as threads:
            compiling = {}
            for length in pieces.buckets:
                rows, log_old = shaped(Rows.empty(self._mesh.size, length), self._split), None
                if not self._one_step:
                    compiling["assess", length] = threads.submit(assess.lower(*weights, rows).compile)
                    log_old = shaped(assess.eval_shape(*weights, rows), self._split)
                if sums is None:
                    outputs = self._spread(gradient, (copied, copied, split, split), copied).eval_shape(
                        *weights, rows, log_old
                    )
                    sums = shaped(outputs, self._copied)
                compiling["add", length] = threads.submit(add.lower(sums, *weights, rows, log_old).compile)
            zeros = jax.jit(lambda: jax.tree.map(jnp.zeros_like, sums), out_shardings=self._copied)
            self._zeros, self._step = zeros.lower().compile(), step.lower(state, sums).compile()
        self._programs = {name: future.result() for name, future in compiling.items()}

    def pack(self, portions: Sequence[Portion]) -> Packed:
        groups, count = [Group.read(block) for block, _, _ in portions], self._config.algorithm.minibatches
        steps, tokens = zip(*(self._pieces.lay_out(groups[first::count]) for first in range(count)), strict=True)
        slots = sum(rows.whole[:, 0].size for rounds in steps for rows in rounds)
        turns = [int(turns) for group in groups for turns in group.turns]
        batch = jax.block_until_ready(jax.device_put(steps, self._split))
        return Packed(
            batch,
            min(group.oldest_version for group in groups),
            Contents(sum(turns), len(turns), sum(tokens), slots, sum(len(group.length) for group in groups)),
        )

    def serialise_weights(self, state: State) -> bytes:
        return self._model.dumps(state["actor"])

    def _require_memory(self) -> None:
        trained = sum(map(math.prod, self._model.trained.values()))
        needed, limit = _BYTES_A_WEIGHT * trained, (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        if limit and needed > limit:
            raise InputError(
                f"training {trained / 1e9:.1f} billion weights takes about {needed / 1e9:.0f} GB on each device, "
                f"which has {limit / 1e9:.0f} GB: set model.lora_rank"
            )

    def _new_state(self, abstract: bool) -> State:
        init = jax.jit(self._pieces.init, out_shardings=self._copied)
        shapes = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in self._model.trained.items()}
        state: State = init.eval_shape(shapes) if abstract else init(self._model.first_trained(self._config.seed))
        return state

    def _update(self, state: State, batch: Sequence[list[Rows]]) -> tuple[State, Metrics]:
        def run(name: str, rows: Rows, *before: Any, after: tuple[Any, ...] = ()) -> Any:
            return self._programs[name, rows.whole.shape[-1]](*before, state["actor"], self._frozen, rows, *after)

        steps = [[(rows, None if self._one_step else run("assess", rows)) for rows in rounds] for rounds in batch]
        logged = []
        for rounds in steps * self._config.algorithm.epochs:
            sums = self._zeros()
            for rows, log_old in rounds:
                sums = run("add", rows, sums, after=(log_old,))
            state, metrics = self._step(state, sums)
            logged.append(metrics)
        return state, _merged(jax.device_get(logged))


def _merged(steps: list[Metrics]) -> Any:
    """The mean of each, over the steps that had any token to take it of. So `skipped` is above 0 if any was."""
    columns = {name: np.array([step[name] for step in steps], float) for name in steps[0]}
    return {name: np.nan if np.isnan(values).all() else np.nanmean(values) for name, values in columns.items()}
