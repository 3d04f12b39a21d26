"""A box on this machine, made of Linux namespaces.

The workspace is a tmpfs that only the box's own processes can see, and they die with this one. So the kernel removes
it, whatever is in it and however this process ends, and nothing here ever walks a tree that the model made.
"""

import asyncio
import json
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from subprocess import PIPE

from headrace.agents.boxes import Limits, Result
from headrace.errors import HeadraceError

WORKSPACE = "/workspace"

_SYSTEM = "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"
_JSON_BYTES_PER_BYTE = 6


class Bubblewrap:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._process: asyncio.subprocess.Process | None = None

    async def run(self, command: Sequence[str], stdin: str, seconds: float) -> Result:
        if self._process is None:
            longest = self._limits.output_bytes * _JSON_BYTES_PER_BYTE + 1024
            self._process = await asyncio.create_subprocess_exec(
                *_command(self._limits),
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                env={},
                limit=longest,
                start_new_session=True,
            )
        process = self._process
        assert process.stdin and process.stdout and process.stderr
        try:
            process.stdin.write(json.dumps([list(command), stdin, seconds]).encode() + b"\n")
            line = await process.stdout.readline()
        except asyncio.CancelledError:
            self._kill()  # or the next command would read this one's result
            raise
        if not line:
            said = (await process.stderr.read()).decode(errors="replace").strip()
            raise HeadraceError(f"bwrap ended: {''.join(said.splitlines()[-1:])}")
        return Result(*json.loads(line))

    async def close(self) -> None:
        if self._process is not None:
            self._kill()
            await self._process.wait()

    def _kill(self) -> None:
        assert self._process and self._process.stdin
        self._process.stdin.close()
        with suppress(ProcessLookupError):
            self._process.kill()


def _command(limits: Limits) -> list[str]:
    if sys.platform != "linux" or not (bwrap := shutil.which("bwrap")):
        raise HeadraceError("it needs Linux, and bubblewrap 0.8 or later (`bwrap`) on PATH")
    variables = {
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "HOME": "/tmp",
        "LANG": "C.UTF-8",
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        # Bytecode is matched to its source by size and whole seconds, so it can hide a quick edit.
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    scratch = {WORKSPACE: limits.disk_bytes, "/tmp": limits.disk_bytes // 4, "/dev/shm": limits.disk_bytes // 4}
    return [
        *(bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
        *("--uid", "1000", "--gid", "1000", "--hostname", "sandbox", "--as-pid-1", "--new-session"),
        *("--die-with-parent", "--proc", "/proc", "--dev", "/dev"),
        *(word for name, value in variables.items() for word in ("--setenv", name, value)),
        *(word for path, size in scratch.items() for word in ("--size", str(size), "--tmpfs", path)),
        *(word for path in _visible() for word in ("--ro-bind", path, path)),
        *("--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", WORKSPACE),
        *(sys.executable, "-I", "-S", "-c", _supervisor(), json.dumps(asdict(limits))),
    ]


@cache
def _visible() -> list[str]:
    """The system, and of this Python only its programs and libraries: its prefix may be a home or a project."""
    python = Path(sys.executable)
    linked = python.parent / python.readlink() if python.is_symlink() else python
    prefixes = {Path(sys.prefix), Path(sys.base_prefix), linked.parents[1], python.resolve().parents[1]}
    own = {os.path.normpath(prefix / part) for prefix in prefixes for part in ("bin", "lib", "lib64", "pyvenv.cfg")}
    own = {path for path in own if not path.startswith("/usr/")} - {*_SYSTEM}
    return [path for path in (*_SYSTEM, *sorted(own)) if Path(path).exists()]


@cache
def _supervisor() -> str:
    return Path(__file__).with_name("bubblewrap_supervisor.py").read_text()
