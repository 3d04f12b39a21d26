"""Running Headrace and its peers as a user would, for the benchmarks beside this file."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
PEERS = Path(os.environ.get("HEADRACE_PEERS", ROOT / ".venv-peers"))
# Both sides may cache their bytecode.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def command(preset: str, run_dir: Path, flags: dict[str, Any]) -> list[str]:
    words = [word for key, value in flags.items() for word in (f"--{key}", str(value))]
    return [sys.executable, "-m", "headrace", "train", preset, "--quiet", "--run-dir", str(run_dir), *words]


def headrace(preset: str, flags: dict[str, Any], cold: bool = False) -> dict[str, Any]:
    """The run's summary. A `cold` run finds nothing in the compilation cache, like a user's first."""
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder) / "run"
        cache = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"} if cold else {}
        subprocess.run(command(preset, run_dir, flags), env=ENVIRONMENT | cache, check=True)
        return json.loads((run_dir / "summary.json").read_text())


def peer(library: str, flags: dict[str, Any]) -> dict[str, Any]:
    """What peers/control.py prints. Its environment is made on first use."""
    python, here = PEERS / "bin" / "python", Path(__file__).parent / "peers"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", here / "requirements.txt"], check=True)
    # Some libraries look for cloud metadata when imported, so the peers get no network.
    offline = ["unshare", "--net", "--map-root-user"] if shutil.which("unshare") else []
    words = [f"--{key}={value}" for key, value in flags.items()]
    arguments = [*offline, python, here / "control.py", library, *words]
    done = subprocess.run(arguments, env=ENVIRONMENT, check=True, capture_output=True, text=True)
    return json.loads(done.stdout.splitlines()[-1])
