"""Writing a model as a folder that `transformers` loads."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from headrace.codec import Array, Arrays
from headrace.llm import architecture, folder
from headrace.llm.model import LanguageModel, transposed

_SHARD_BYTES = 4 * 10**9


def merged(model: LanguageModel, trained: Arrays) -> Iterator[tuple[str, Array]]:
    """Every weight, one at a time, with any adapter added in."""
    if not model.settings.lora_rank:
        yield from trained.items()
        return
    for name, array in model.base(0):
        if (adapter := name.removesuffix("weight") + "lora_") + "a" in trained:
            array = array.astype(np.float32) + model.lora_scale * trained[adapter + "a"] @ trained[adapter + "b"]
        yield name, array


def write(model: LanguageModel, weights: Iterable[tuple[str, Array]], target: Path, dtype: str) -> None:
    """`target` must not exist."""
    target.mkdir(parents=True)
    source = folder.locate(model.settings)
    for name in folder.TEXT_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)
    config = architecture.read_config(model.settings) | {"dtype": dtype, "torch_dtype": dtype}
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    homes: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_shards(weights, jnp.dtype(dtype)), 1):
        safetensors.numpy.save_file(shard, target / (file := f"model-{number:05}.safetensors"), {"format": "pt"})
        shutil.copymode(target / "config.json", target / file)  # safetensors makes it private
        homes |= dict.fromkeys(shard, file)
        total += sum(array.nbytes for array in shard.values())
    if number == 1:
        (target / file).rename(target / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (target / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _shards(weights: Iterable[tuple[str, Array]], dtype: np.dtype) -> Iterator[Arrays]:
    shard: Arrays = {}
    for name, array in weights:
        if sum(held.nbytes for held in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
        shard[name if name.startswith("lm_head") else f"model.{name}"] = np.ascontiguousarray(
            transposed(name, array), dtype
        )
    yield shard
