"""The frozen policy, of whatever kind."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from headrace import plugins, rpc
from headrace.chunks import identity
from headrace.codec import Array, Arrays
from headrace.errors import HeadraceError, InputError, needs_extra, one_line
from headrace.realtime_config import RealtimeConfig


class Proposal(NamedTuple):
    chunk: Array  # [H, d]
    token: Array  # of one axis, and empty if the base gives none


class BasePolicy:
    """Wraps a callable from a dict to a chunk [H, d], or to a dict of `actions` and, optionally, `token`.

    Its argument has the robot's observations, `committed` [n, d] if the robot sent it, and the run's `prompt` if any.
    """

    def __init__(self, config: RealtimeConfig) -> None:
        self._settings, self._timing = config.base, config.timing
        self._policy = self._load()

    def _load(self) -> Callable[[dict[str, Any]], Any]:
        settings = self._settings
        if settings.id.startswith(("ws://", "wss://")):
            with needs_extra("realtime"):
                from headrace.chunks.openpi import RemotePolicy
            return RemotePolicy(settings.id)
        if folder := identity.folder_of(identity.pinned(settings)):
            from headrace.chunks.cloned import ClonedPolicy

            cloned = ClonedPolicy.load(folder)
            if cloned.rate_hz != self._timing.rate_hz:
                raise InputError(f"timing.rate_hz must be {cloned.rate_hz:g}, as the base's demonstrations were")
            return cloned
        found = plugins.load(settings.id, "base.id")
        try:
            policy = found(**settings.kwargs) if settings.kwargs or inspect.isclass(found) else found
        except Exception as error:
            raise InputError(f"base.id: cannot make {settings.id!r}: {one_line(error)}") from error
        if not callable(policy):
            raise InputError(f"base.id: {settings.id} is not callable")
        return policy  # type: ignore[no-any-return]

    def __call__(self, observation: Arrays, committed: Array | None, width: int) -> Proposal:
        extras = {"committed": committed, "prompt": self._settings.prompt}
        try:
            reply = self._policy(observation | {key: value for key, value in extras.items() if value is not None})
            reply = reply if isinstance(reply, Mapping) else {"actions": reply}
            token = reply.get("token")
            chunk, token = (np.array(part, np.float32) for part in (reply["actions"], () if token is None else token))
        except HeadraceError:
            raise
        except Exception as error:
            raise rpc.unavailable(f"the base policy failed: {one_line(error)}") from error
        n = self._timing.window
        if (
            self._timing.synchronous and committed is not None and chunk.shape[1:] == (width,)
        ):  # its first slots are then the ones that run
            chunk = np.concatenate([committed, chunk], dtype=np.float32)
        if chunk.shape[1:] != (width,) or len(chunk) < 2 * n:
            raise InputError(f"the base gave a chunk of shape {chunk.shape}, but at least {(2 * n, width)} is needed")
        if not (np.isfinite(chunk[: 2 * n]).all() and np.isfinite(token).all()):
            raise rpc.unavailable("the base policy gave numbers that are not finite")
        return Proposal(chunk, token.ravel())
