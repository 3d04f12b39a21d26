"""The agent repairs a small repository in the sandbox, until its tests pass. See repair.toml for how to train it."""

import json
import random
import runpy
from pathlib import Path

from headrace.agents import ToolEnvironment
from headrace.agents.sandbox import Sandbox
from headrace.chat import Task

MODULE = Path(__file__).with_name("project") / "stats.py"
SOURCE, WORKING = MODULE.read_text(), runpy.run_path(str(MODULE))
FUNCTIONS = "mean", "median", "spread", "running_totals"
BUGS = [
    ("/ len(values)", "/ (len(values) - 1)"),
    ("sorted(values)", "list(values)"),
    ("middle - 1", "middle + 1"),
    ("max(values) - min(values)", "max(values) + min(values)"),
    ("index + 1", "index"),
    ("range(len(values))", "range(1, len(values))"),
]


class Repair(ToolEnvironment):
    preflight = Sandbox.preflight

    def __init__(self, task: Task) -> None:
        self.sandbox = Sandbox()
        super().__init__(task, [self.sandbox])
        draw = random.Random(task["seed"])
        self.broken = SOURCE.replace(*draw.choice(BUGS))
        # The first list is out of order in the middle, so that every bug fails a test.
        lists = [[9, 1, 30, 4], *(draw.sample(range(1, 100), length) for length in (5, 6, 7))]
        cases = [(f"stats.{name}({values})", WORKING[name](values)) for values in lists for name in FUNCTIONS]
        self.cases, self.shown = cases, cases[: len(cases) // 2]

    async def reset(self) -> str:
        tests = "".join(f"assert {call} == {wanted}\n" for call, wanted in self.shown)
        await self.sandbox.write("stats.py", self.broken)
        await self.sandbox.write("test_stats.py", f"import stats\n\n{tests}print('passed')\n")
        return "`python test_stats.py` fails in your workspace. Fix the bug in stats.py, then say that you are done."

    async def score(self, text: str) -> bool:
        """Reruns the pristine tests, and as many that the agent never saw, on its stats.py in a fresh sandbox.

        The results are compared out here, so it gains nothing by editing the tests or by exiting early.
        """
        repaired = await self.sandbox.run(["cat", "stats.py"])
        judge = Sandbox()
        try:
            await judge.write("stats.py", repaired.output)
            calls = ", ".join(call for call, _ in self.cases)
            result = await judge.run(["python", "-c", f"import json, stats; print('\\n' + json.dumps([{calls}]))"])
        finally:
            await judge.close()
        try:
            return json.loads(result.output.strip().rpartition("\n")[2]) == [wanted for _, wanted in self.cases]
        except (ValueError, RecursionError):
            return False
