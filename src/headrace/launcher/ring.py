"""Starting and stopping Redis and the four services."""

import importlib.util
import os
import socket
from collections.abc import Sequence

from headrace import plugins
from headrace.agent_config import AgentConfig
from headrace.configure import RunConfig
from headrace.launcher import children
from headrace.launcher.children import Child, Children
from headrace.launcher.redis_server import RunRedis
from headrace.realtime_config import RealtimeConfig
from headrace.run_dir import RunDir


class Ring:
    """Everything listens on a socket in a private folder, but for a gateway that is given a loopback port."""

    def __init__(self, family: Children, run: RunDir, config: RunConfig, launched: float, resumed: bool) -> None:
        self._family, self.children, local = family, family.all, config.local
        self._redis = RunRedis(family, run, resumed, sync_always=isinstance(config, RealtimeConfig))
        gateways = self._addresses("gateway", local.gateways)
        if local.port or not config.env.count:
            gateways[0] = f"127.0.0.1:{local.port or _free_port()}"
        self.gateway, http = gateways[0], None
        if isinstance(config, AgentConfig) and (local.http_port or not config.env.count):
            http = f"127.0.0.1:{local.http_port or _free_port()}"
        self.endpoint = http and f"http://{http}"
        collectors, buffers = self._addresses("collector", local.collectors), self._addresses("buffer", local.buffers)
        learners, to_buffers = self._addresses("learner", 1), ["--buffer", _target(buffers)]

        # Services and runs may share a GPU if none takes all its memory. A TPU has room for one process.
        gpu = {"XLA_PYTHON_CLIENT_PREALLOCATE": os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false")}
        tpu = {"JAX_PLATFORMS": "cpu"} if importlib.util.find_spec("libtpu") else {}
        self.samples_on_cpu = bool(tpu) and isinstance(config, AgentConfig)
        token = {"HEADRACE_TOKEN": os.environ.get("HEADRACE_TOKEN", "")}
        resume = ["--run-dir", str(run.path.absolute()), "--resume", "--launched", str(launched)]
        (self.learner,) = self._serve("learner", learners, [*to_buffers, *resume], gpu)
        self._collectors = self._serve("collector", collectors, [*to_buffers, "--learner", *learners], gpu | tpu)
        self._buffers = self._serve("buffer", buffers, ["--namespace", run.id], {"HEADRACE_REDIS_URL": self._redis.url})
        to_peers = [*to_buffers, "--collector", _target(collectors)]
        self._gateways = self._serve("gateway", gateways, to_peers, token, ["--http", http] if http else [])

    def stop(self, seconds: float) -> None:
        """Stops what is left, each tier before the one that it writes to. Streams get `seconds` to finish."""
        children.stop([*self._gateways, *self._collectors], seconds)
        children.stop(self._buffers, 2)
        self._redis.stop()

    def _addresses(self, service: str, count: int) -> list[str]:
        return [f"unix:{self._family.sockets / name}" for name in _names(service, count)]

    def _serve(
        self, service: str, addresses: list[str], flags: list[str], variables: dict[str, str], first: Sequence[str] = ()
    ) -> list[Child]:
        """The first replica gets the flags in `first` too."""
        python, imports = plugins.child_python("headrace")
        commands = [[*python, "serve", service, *flags, "--listen", address] for address in addresses]
        commands[0] += first
        names = _names(service, len(addresses))
        return [self._family.start(*child, imports | variables) for child in zip(names, commands, strict=True)]


def _names(service: str, count: int) -> list[str]:
    return [service] if count == 1 else [f"{service}-{number + 1}" for number in range(count)]


def _target(addresses: list[str]) -> str:
    return "unix:" + ",".join(address.removeprefix("unix:") for address in addresses)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
