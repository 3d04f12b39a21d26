"""Starting and stopping Redis and the four services."""

import importlib.util
import os
import socket
import sys

from headrace.config import Config
from headrace.launcher import children, redis_server
from headrace.launcher.children import Child, Children
from headrace.run_dir import RunDir


class Ring:
    """Everything listens on a socket in a private folder, but for a gateway that is given a loopback port."""

    def __init__(self, family: Children, run: RunDir, config: Config, launched: float) -> None:
        self._family, local = family, config.local
        self._redis_socket = family.sockets / "redis"
        self._redis: list[Child] = []
        # The URL may hold a password, so it travels in the environment, and not on a command line.
        if not (url := os.environ.get("HEADRACE_REDIS_URL")):
            run.redis.mkdir(exist_ok=True)
            self._redis = [family.start("redis", redis_server.command(self._redis_socket, run.redis))]
            url = f"unix://{self._redis_socket}"

        gateways, collectors = (
            self._addresses("gateway", local.gateways),
            self._addresses("collector", local.collectors),
        )
        buffers, (learner,) = self._addresses("buffer", local.buffers), self._addresses("learner", 1)
        if local.port or not config.env.count:
            gateways["gateway" if local.gateways == 1 else "gateway-1"] = f"127.0.0.1:{local.port or _free_port()}"
        self.gateway = next(iter(gateways.values()))
        to_buffers, to_learner = ["--buffer", _target(buffers)], f"unix:{family.sockets / learner}"

        # Collectors may share a GPU with the learner, but a TPU has room for one process.
        has_tpu = importlib.util.find_spec("libtpu")
        sharing = {"JAX_PLATFORMS": "cpu"} if has_tpu else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        resume = ["--run-dir", str(run.path.absolute()), "--resume", "--launched", str(launched)]
        (self.learner,) = self._serve("learner", {learner: to_learner}, [*to_buffers, *resume], {})
        self._collectors = self._serve(
            "collector", collectors, [*to_buffers, "--learner", to_learner], sharing
        )
        self._buffers = self._serve("buffer", buffers, ["--namespace", run.id], {"HEADRACE_REDIS_URL": url})
        self._gateways = self._serve("gateway", gateways, [*to_buffers, "--collector", _target(collectors)], {})

    def stop(self, seconds: float) -> None:
        """Stops what is left, each tier before the one that it writes to. Streams get `seconds` to finish."""
        children.stop([*self._gateways, *self._collectors], seconds)
        children.stop(self._buffers, 2)
        if self._redis and self._redis[0].running:
            redis_server.compact(self._redis_socket)
            children.stop(self._redis, 5)

    def _addresses(self, service: str, count: int) -> dict[str, str]:
        names = [service] if count == 1 else [f"{service}-{number + 1}" for number in range(count)]
        return {name: f"unix:{self._family.sockets / name}" for name in names}

    def _serve(
        self, service: str, addresses: dict[str, str], flags: list[str], environment: dict[str, str]
    ) -> list[Child]:
        # Children import what we can: the user's environment may be a module beside their script.
        environment = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONUNBUFFERED": "1",
        } | environment
        command = [sys.executable, "-m", "headrace", "serve", service, *flags, "--listen"]
        return [self._family.start(name, [*command, address], environment) for name, address in addresses.items()]


def _target(addresses: dict[str, str]) -> str:
    return "unix:" + ",".join(address.removeprefix("unix:") for address in addresses.values())


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
