"""Running Headrace and its peers as a user would, for the benchmarks beside this file."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from headrace.launcher import conda

ROOT = Path(__file__).parent.parent
PEERS = Path(os.environ.get("HEADRACE_PEERS", ROOT / ".venv-peers"))
TUNIX = Path(os.environ.get("HEADRACE_TUNIX", ROOT / ".venv-tunix"))
UNILAB = Path(os.environ.get("HEADRACE_UNILAB", ROOT / ".venv-unilab"))
KEEP = os.environ.get("HEADRACE_KEEP_RUNS")
"""A folder in which to keep each run, to look at afterwards."""
# Both sides may cache their bytecode.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def command(preset: str, run_dir: Path, flags: dict[str, Any]) -> list[str]:
    words = [word for key, value in flags.items() for word in (f"--{key}", str(value))]
    return [sys.executable, "-m", "headrace", "train", preset, "--quiet", "--run-dir", str(run_dir), *words]


@contextmanager
def trained(preset: str, flags: dict[str, Any], cold: bool = False) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The run's directory and summary. A `cold` run finds nothing in the compilation cache, like a user's first."""
    with (
        nullcontext(tempfile.mkdtemp(prefix=f"{preset}-", dir=KEEP))
        if KEEP
        else tempfile.TemporaryDirectory() as folder
    ):
        run_dir = Path(folder) / "run"
        cache = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"} if cold else {}
        subprocess.run(command(preset, run_dir, flags), env=ENVIRONMENT | cache, check=True)
        yield run_dir, json.loads((run_dir / "summary.json").read_text())


def headrace(preset: str, flags: dict[str, Any], cold: bool = False) -> dict[str, Any]:
    with trained(preset, flags, cold) as (_, summary):
        return summary


def evaluate(run_dir: Path, *flags: str) -> dict[str, Any]:
    arguments = [sys.executable, "-m", "headrace", "eval", run_dir, "--json", *flags]
    return json.loads(subprocess.run(arguments, env=ENVIRONMENT, check=True, capture_output=True).stdout)


def dropped_share(summary: dict[str, Any]) -> float:
    return sum(summary["ledger"]["dropped"].values()) / summary["ledger"]["produced"]


def peer(library: str, flags: dict[str, Any]) -> dict[str, Any]:
    """What peers/control.py prints."""
    return _peer(PEERS, sys.executable, "requirements.txt", ["control.py", library], flags)


def unilab(flags: dict[str, Any]) -> dict[str, Any]:
    """What peers/robots.py prints."""
    return _peer(UNILAB, sys.executable, "requirements-robots.txt", ["robots.py"], flags)


def tunix(flags: dict[str, Any]) -> dict[str, Any]:
    """What peers/agentic.py prints. Tunix needs Python 3.12 or later."""
    python = (
        sys.executable if sys.version_info >= (3, 12) or TUNIX.exists() else conda.programs("python", "3.13") / "python"
    )
    return _peer(TUNIX, python, "requirements-agentic.txt", ["agentic.py"], flags)


def _peer(venv: Path, base: str | Path, requirements: str, script: list[str], flags: dict[str, Any]) -> dict[str, Any]:
    """The peer's environment is made on first use."""
    python, here = venv / "bin" / "python", Path(__file__).parent / "peers"
    if not python.exists():
        subprocess.run([base, "-m", "venv", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", here / requirements], check=True)
    # Some libraries look for cloud metadata when imported, so the peers get no network.
    offline = ["unshare", "--net", "--map-root-user"] if shutil.which("unshare") else []
    arguments = [*offline, python, *script, *(f"--{key}={value}" for key, value in flags.items())]
    done = subprocess.run(arguments, env=ENVIRONMENT, cwd=here, check=True, capture_output=True, text=True)
    return json.loads(done.stdout.splitlines()[-1])
