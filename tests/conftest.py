import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import redis
from harness import Processes, until
from hypothesis import settings

from headrace.launcher import redis_server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@contextmanager
def short_folder():
    """A socket's path has a low limit on its length."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def redis_url():
    with short_folder() as folder:
        server = subprocess.Popen(redis_server.command(folder / "redis", folder), stdout=subprocess.DEVNULL)
        try:
            until((folder / "redis").exists)
            yield f"unix://{folder}/redis"
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def empty_redis(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        client.flushall()
        yield client


def _processes():
    with short_folder() as folder:
        processes = Processes(folder)
        try:
            yield processes
        finally:
            processes.kill()


processes = pytest.fixture(_processes, name="processes")
shared_processes = pytest.fixture(_processes, name="shared_processes", scope="module")
