"""Tiny language models, and ways to talk to them."""

import asyncio
import json
import shutil

import jax
import numpy as np

from headrace import configure
from headrace.agent_config import Model
from headrace.llm import folder, packed
from headrace.waiting import first

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def config_of(preset, **keys):
    """`model__id=...` sets `model.id`."""
    return configure.build(configure.read(preset) | {key.replace("__", "."): value for key, value in keys.items()})


def copy_of(name, target, template=None, **config):
    """A built-in model's folder, with another chat template or other keys in its config."""
    shutil.copytree(folder.locate(Model(id=f"headrace:{name}")), target, dirs_exist_ok=True)
    (target / "config.json").write_text(json.dumps(json.loads((target / "config.json").read_text()) | config))
    if template:
        (target / "chat_template.jinja").write_text(template)
    return str(target)


def logits_of(model, weights, tokens):
    """[T, vocabulary] for one sequence, with no cache."""

    def run(weights, tokens):
        decoder = model.decoder(weights)
        return decoder.logits(packed.hidden_states(decoder, tokens, np.arange(tokens.shape[1])[None]))

    return np.asarray(jax.jit(run)(weights, np.array([tokens])))


def nudged(weights, seed=1, scale=0.05):
    """Other weights, in which no adapter, bias or norm is trivial."""
    random = np.random.default_rng(seed)
    return {name: (array + random.normal(0, scale, array.shape)).astype(np.float32) for name, array in weights.items()}


def with_running(sampler, work):
    return asyncio.run(first(work, sampler.run()))
