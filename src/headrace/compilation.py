"""Setting XLA up, and keeping compilation out of a run's steady state."""

import importlib.util
import math
import os

import jax

from headrace.cache import cache_dir
from headrace.config import Config
from headrace.spaces import Spaces


def _width(config: Config, spaces: Spaces) -> float:
    """The network's widest layer, or infinity if it is the user's own, or has a large input."""
    if config.network.factory or spaces.observation_bytes > 2048:
        return math.inf
    return max(config.network.hidden, default=0)


def is_small(config: Config, spaces: Spaces) -> bool:
    return _width(config, spaces) <= 128


def choose_cpu_threads(small: bool) -> None:
    """Gives a small network one thread. More would finish no sooner, and spin on cores that others need.

    This works only before JAX first uses a device.
    """
    has_accelerator = any(map(importlib.util.find_spec, ["jax_plugins", "libtpu"]))
    on_cpu = jax.config.jax_platforms == "cpu" or not has_accelerator  # type: ignore[attr-defined]
    if on_cpu and small:  # compiling for a GPU would get one thread too
        os.environ.setdefault("PJRT_NPROC", "1")


def choose_inference_device(config: Config, spaces: Spaces) -> None:
    """Keeps a small network on the CPU, which is done before its input would have reached an accelerator.

    This works only before JAX first uses a device, and `JAX_PLATFORMS` overrules it.
    """
    if _width(config, spaces) <= 256 and not os.environ.get("JAX_PLATFORMS"):
        jax.config.update("jax_platforms", "cpu")


def options(config: Config) -> dict[str, str | bool]:
    """A GPU otherwise picks kernels by timing them, and sums in any order, so no two runs would agree."""
    return {"xla_gpu_deterministic_ops": True} if config.lockstep and jax.default_backend() == "gpu" else {}


def use_persistent_cache() -> None:
    """Keeps every compiled program on disk, unless the user has set JAX's cache up themselves."""
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class Compilations:
    """Counts this process's compilations while `warm` is set. Each of those is a stall, and so a fault."""

    def __init__(self) -> None:
        self.warm = False
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._hear)

    def _hear(self, event: str, duration_secs: float, **_: str | int) -> None:
        if self.warm and event == "/jax/core/compile/backend_compile_duration":
            self.count += 1
