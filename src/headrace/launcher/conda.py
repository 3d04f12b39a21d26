"""Programs from conda-forge, installed into the user's cache without root.

`python -m headrace.launcher.conda PACKAGE VERSION` prints the folder that holds them.
"""

import fcntl
import shutil
import sys
from pathlib import Path

from headrace.cache import cache_dir
from headrace.errors import HeadraceError, needs_extra, one_line


def programs(package: str, version: str) -> Path:
    """The package's `bin` folder. On first use this installs it, and says so."""
    prefix = cache_dir() / f"{package}-{version}"
    complete = prefix / "complete"
    if not complete.exists():
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with (prefix.parent / f"{package}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                print(f"installing {package} {version} from conda-forge into {prefix}", file=sys.stderr)
                shutil.rmtree(prefix, ignore_errors=True)
                _install(f"{package}={version}", prefix)
                complete.touch()
    return prefix / "bin"


def _install(wanted: str, prefix: Path) -> None:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with needs_extra("all"):
        import rattler

    async def fetch() -> None:
        records = await rattler.solve(["conda-forge"], [wanted], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=False)

    try:
        with ThreadPoolExecutor(1) as thread:  # the caller may have an event loop of its own
            thread.submit(asyncio.run, fetch()).result()
    except Exception as error:
        raise HeadraceError(f"could not install {wanted} ({one_line(error)}): put it on PATH yourself") from None


if __name__ == "__main__":
    print(programs(*sys.argv[1:]))
