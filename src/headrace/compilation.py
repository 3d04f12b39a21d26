"""Setting XLA up, and keeping compilation out of a run's steady state."""

import os

import jax

from headrace.cache import cache_dir
from headrace.config import Config
from headrace.spaces import Spaces


def choose_cpu_threads(config: Config, spaces: Spaces) -> None:
    """Gives a small network one thread. More would finish no sooner, and spin on cores that physics needs.

    This works only before JAX first uses a device.
    """
    narrow = config.network.factory is None and max(config.network.hidden, default=0) <= 128
    if narrow and spaces.observation_bytes <= 1024:
        os.environ.setdefault("PJRT_NPROC", "1")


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
