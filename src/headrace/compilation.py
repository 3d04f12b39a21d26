"""Keeping compilation out of a run's steady state."""

import jax

from headrace.cache import cache_dir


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
