"""Process 1 of a box. It reads commands as lines of JSON, holds each to the limits, and writes its result.

It runs inside the box, so it imports nothing of Headrace. No command can signal it, since it is process 1.
"""

import ctypes
import json
import os
import re
import resource
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

POLL_SECONDS = 0.02
PR_SET_DUMPABLE, MFD_CLOEXEC = 4, 1
LIBC = ctypes.CDLL(None)


def main(limits: dict[str, Any]) -> None:
    if os.getpid() != 1:
        sys.exit("this ends every process that it can see, so it runs only as process 1 of a box")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    LIBC.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # keeps commands out of this process's memory and pipes
    caps = {
        resource.RLIMIT_DATA: limits["memory_bytes"],
        resource.RLIMIT_FSIZE: limits["disk_bytes"],
        resource.RLIMIT_CORE: 0,
    }
    # Older kernels count all of the user's processes, and not only the box's.
    if [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 14]:
        caps[resource.RLIMIT_NPROC] = limits["processes"] + 8
    for kind, cap in caps.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (cap, cap))
    for line in sys.stdin:
        command, stdin, seconds = json.loads(line)
        try:
            result = run(command, stdin, time.monotonic() + seconds, limits)
        except (OSError, ValueError) as error:
            result = 126, f"cannot run the command: {error}"[:200], ""
        print(json.dumps(result), flush=True)


def run(command: list[str], stdin: str, deadline: float, limits: dict[str, Any]) -> tuple[int, str, str]:
    with os.fdopen(LIBC.memfd_create(b"stdin", MFD_CLOEXEC), "w+b") as given:  # conda's Python has no os.memfd_create
        given.write(stdin.encode())
        given.seek(0)
        process = subprocess.Popen(
            command, stdin=given, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
    assert process.stdout
    with process.stdout as pipe:
        output, limit, watched = bytearray(), "", [pipe]
        while not limit and process.poll() is None:
            if select.select(watched, [], [], POLL_SECONDS if watched else 0.001)[0]:
                output += (chunk := os.read(pipe.fileno(), 2**16))
                watched = watched if chunk else []
            limit = "output" if len(output) > limits["output_bytes"] else passed(deadline, limits)
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
        status = process.wait()
        with suppress(ChildProcessError):
            while True:
                os.wait()
        output += pipe.read()
    if len(output) > limits["output_bytes"]:
        limit = "output"
    text = output[: limits["output_bytes"]].decode(errors="replace")
    return status if status >= 0 else 128 - status, text, limit


def passed(deadline: float, limits: dict[str, Any]) -> str:
    """The limit that the box's processes together have passed, if any."""
    threads = pages = 0
    for folder in Path("/proc").iterdir():
        if folder.name.isdecimal() and folder.name != "1":
            with suppress(OSError, IndexError):
                fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
                threads, pages = threads + int(fields[17]), pages + int(fields[21])
    if threads > limits["processes"]:
        return "process"
    if pages * resource.getpagesize() > limits["memory_bytes"]:
        return "memory"
    return "time" if time.monotonic() > deadline else ""


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
