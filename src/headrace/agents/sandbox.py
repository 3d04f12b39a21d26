"""The tools `shell` and `python`, and a workspace that lasts for one episode."""

import asyncio
import time
from collections.abc import Callable, Sequence

from headrace.agents.boxes import Box, Limits, Result
from headrace.agents.bubblewrap import Bubblewrap
from headrace.agents.user_code import inline
from headrace.errors import HeadraceError, InputError, one_line

_DEFAULTS = Limits()


class Sandbox:
    """A toolkit for `ToolEnvironment.add_tools`. Nothing starts until the first command."""

    @inline
    def __init__(self, limits: Limits = _DEFAULTS, make_box: Callable[[Limits], Box] = Bubblewrap) -> None:
        self.tools = self.shell, self.python
        self._limits, self._box = limits, make_box(limits)
        self._turn = asyncio.Lock()

    @classmethod
    async def preflight(cls) -> None:
        """Raises `InputError` unless commands can run here."""
        sandbox = cls()
        try:
            if (result := await sandbox.run(["bash", "-c", "python -c pass"])).status:
                raise HeadraceError(str(result))
        except (HeadraceError, OSError) as error:
            raise InputError(f"no sandbox, and commands never run without one: {one_line(error)}") from None
        finally:
            await sandbox.close()

    async def shell(self, command: str) -> str:
        """Runs a bash command in your workspace, which keeps its files. There is no network."""
        return str(await self.run(["bash", "-c", command]))

    async def python(self, code: str) -> str:
        """Runs a Python program in your workspace, and returns what it prints."""
        return str(await self.run(["python", "-"], code))

    async def write(self, path: str, text: str) -> None:
        """Puts a file in the workspace."""
        script = 'mkdir -p -- "$(dirname -- "$1")" && cat > "$1"'
        if (result := await self.run(["bash", "-c", script, "write", path], text)).status:
            raise OSError(f"cannot write {path}: {result}")

    async def run(self, command: Sequence[str], stdin: str = "") -> Result:
        """Commands take turns. Time in the queue counts, so that all of a reply's calls end within the one limit."""
        deadline = time.monotonic() + self._limits.seconds
        async with self._turn:
            return await self._box.run(command, stdin, deadline - time.monotonic())

    async def close(self) -> None:
        await self._box.close()
