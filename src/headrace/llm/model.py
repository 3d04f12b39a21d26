"""A run's language model: which weights it has, which of them are trained, and where they start."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from headrace.agent_config import Model
from headrace.codec import Array, Arrays
from headrace.errors import InputError, one_line
from headrace.llm import architecture, folder
from headrace.llm.decoder import Build, Decoder

Weights: TypeAlias = dict[str, Any]
_PREFIXES = "language_model.model.", "model.language_model.", "language_model.", "model."
_SMALL_PARAMETERS = 2_000_000


class LanguageModel:
    """With LoRA the adapters are *trained* and the base is *frozen*. Without it, every weight is trained."""

    def __init__(self, settings: Model) -> None:
        self.settings, self.architecture = settings, architecture.read(settings)
        self.shapes: dict[str, tuple[int, ...]] = {}
        Decoder(Build(self.architecture, None, settings.lora_rank), self.shapes.setdefault)
        self.trained = {name: shape for name, shape in self.shapes.items() if not settings.lora_rank or _adapts(name)}

    @property
    def small(self) -> bool:
        """Whether its sums are too short to gain from a second core."""
        return sum(map(math.prod, self.shapes.values())) < _SMALL_PARAMETERS

    @property
    def dtype(self) -> np.dtype[Any]:
        """What it computes in."""
        automatic = "float32" if jax.default_backend() == "cpu" else "bfloat16"
        return jnp.dtype(automatic if self.settings.dtype == "auto" else self.settings.dtype)

    @property
    def lora_scale(self) -> float:
        return self.settings.lora_alpha / (self.settings.lora_rank or 1)

    def decoder(self, weights: Mapping[str, jax.Array], adapted: bool = True) -> Decoder:
        build = Build(self.architecture, self.dtype, self.settings.lora_rank, self.lora_scale)
        return Decoder(build if adapted else dataclasses.replace(build, lora_rank=0), lambda name, _: weights[name])

    def base(self, seed: int) -> Iterator[tuple[str, Array]]:
        """The weights that `model.id` names, one at a time, and in the type that they are stored in."""
        wanted = {name: shape for name, shape in self.shapes.items() if not _adapts(name)}
        if self.settings.random_weights:
            yield from self._random(wanted, seed).items()
            return
        for path in folder.weight_files(folder.locate(self.settings, weights=True)):
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    for stored in file.keys():  # noqa: SIM118
                        name = stored.removeprefix(next((p for p in _PREFIXES if stored.startswith(p)), ""))
                        if shape := wanted.pop(name, None):
                            array = transposed(name, file.get_tensor(stored))
                            if array.shape != shape:
                                raise InputError(f"model.id: {stored} in {path} does not fit its config.json")
                            yield name, array
            except (OSError, TypeError, safetensors.SafetensorError) as error:
                raise InputError(f"model.id: cannot read {path}: {one_line(error)}") from None
        if wanted:
            raise InputError(f"model.id: its files lack the weight {next(iter(wanted))}")

    def load_base(self, seed: int, where: Any = None) -> Weights:
        """`base` on the device, in the type to compute in."""
        return {name: jax.device_put(np.array(array, self.dtype, order="C"), where) for name, array in self.base(seed)}

    def first_trained(self, seed: int) -> Arrays:
        """In float32."""
        if self.settings.lora_rank:
            return self._random(self.trained, seed)
        return {name: np.array(array, np.float32, order="C") for name, array in self.base(seed)}

    def dumps(self, trained: Weights) -> bytes:
        """As safetensors, which unlike a protobuf message may pass 2 GB."""
        return safetensors.numpy.save(jax.device_get(_cast(trained, self.dtype)))

    def loads(self, data: bytes) -> Arrays:
        arrays = {}
        for name, view in safetensors.deserialize(data):
            stored = np.frombuffer(view["data"], jnp.bfloat16 if view["dtype"] == "BF16" else np.float32)
            arrays[name] = stored.reshape(view["shape"])
        return arrays

    def _random(self, shapes: Mapping[str, tuple[int, ...]], seed: int) -> Arrays:
        random, a = np.random.default_rng(seed), self.architecture

        def draw(name: str, shape: tuple[int, ...]) -> Array:
            if name.endswith("lora_a"):
                return random.uniform(-1, 1, shape) / math.sqrt(shape[0])
            if name.endswith("norm.weight"):
                return np.full(shape, not a.gemma)
            return random.normal(0, a.initial_std, shape) if name.endswith("weight") else np.zeros(shape)

        return {name: draw(name, shape).astype(np.float32) for name, shape in shapes.items()}


@functools.partial(jax.jit, static_argnums=1)
def _cast(weights: Weights, dtype: np.dtype[Any]) -> Weights:
    return {name: array.astype(dtype) for name, array in weights.items()}


def transposed(name: str, array: Array) -> Array:
    """From the layout of the files to the decoder's, or back."""
    return array.T if name.endswith("_proj.weight") else array


def _adapts(name: str) -> bool:
    return name.endswith(("lora_a", "lora_b"))
