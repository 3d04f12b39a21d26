import asyncio
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from harness import until

from headrace.agents import Outcome, TaskEnvironment, ToolEnvironment, run_episode, user_code
from headrace.agents.calculator import calculator
from headrace.agents.rewards import number
from headrace.chat import Ending, OutOfContext, Reply


async def agree(messages, tools):
    return Reply("yes")


def environment(**methods):
    """An environment class with these methods, and a count of its closings."""
    usual = {
        "__init__": lambda self, task: None,
        "reset": lambda self: "go",
        "step": lambda self, action: ("again", 1),
        "close": lambda self: self.closings.append(1),
        "closings": [],
    }
    return type("Toy", (), usual | methods)


def episode(make, ask=agree, step_timeout=30.0, **more):
    return run_episode(make, None, {"seed": 0}, ask, max_turns=3, step_timeout=step_timeout, **more)


def raising(error):
    def method(*_):
        raise error

    return method


def test_rewards_add_up_until_the_turns_run_out():
    toy = environment()
    assert asyncio.run(episode(toy)) == Ending("out_of_turns", 3.0)
    assert toy.closings == [1]


def test_numpy_values_become_plain_ones():
    toy = environment(step=lambda *_: Outcome(None, np.float32(0.5), np.True_, np.False_))
    ending = asyncio.run(episode(toy))
    assert (ending.status, type(ending.reward), ending.success) == ("done", float, False)


def test_out_of_context_keeps_the_reward_so_far(script):
    assert asyncio.run(episode(environment(), script("a", raising(OutOfContext())))) == Ending("out_of_context", 1.0)


@pytest.mark.parametrize("error", [KeyError("mine"), TimeoutError(), asyncio.CancelledError()])
def test_what_ask_raises_passes_through_after_closing(script, error):
    toy = environment()

    async def main():
        with pytest.raises(type(error)) as caught:
            await episode(toy, script(raising(error)))
        assert caught.value is error and toy.closings == [1]

    asyncio.run(main())


def test_time_in_ask_does_not_count():
    async def slow(messages, tools):
        await asyncio.sleep(0.3)
        return Reply("7")

    task = {"prompt": "?", "answer": 7}
    assert asyncio.run(run_episode(TaskEnvironment, None, task, slow, max_turns=1, step_timeout=0.1)).success


@pytest.mark.parametrize("error", [KeyError("x"), SystemExit(3), asyncio.CancelledError(), TimeoutError()])
@pytest.mark.parametrize("method", ["__init__", "reset", "step", "close"])
def test_whatever_is_raised_fails_the_episode(method, error):
    toy = environment(**{method: raising(error)})
    ending = asyncio.run(episode(toy))
    what = "environment constructor" if method == "__init__" else method
    assert (ending.status, ending.cause) == ("failed", f"{what} raised {type(error).__name__}")
    assert "Traceback" in ending.detail
    assert len(toy.closings) == (method in ("reset", "step"))


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (None, "step returned NoneType, not an Outcome"),
        (("o", 0, False, False, {}), "step returned tuple, not an Outcome"),
        (("o", float("nan")), "reward is not finite"),
        (("o", 10**5000), "reward is not finite"),
        (("o", "1"), "reward is not a number"),
        (("o", 1, "no"), "done is not a bool"),
        ((3, 0), "observation is not text or messages"),
        (("\ud800", 0), "message holds a lone surrogate"),
        (({"role": "user", "content": "a", "more": object()}, 0), "message is not JSON"),
        (({"role": "user", "content": 3}, 0), "message content is not text"),
        (({"role": "narrator", "content": "a"}, 0), "message has no known role"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nonsense_is_named(result, cause):
    ending = asyncio.run(episode(environment(step=lambda *_: result)))
    assert (ending.status, ending.cause) == ("failed", cause)
    ending.detail.encode()


def test_a_busy_loop_times_out_and_is_stopped():
    stopped = threading.Event()

    def spin(*_):
        try:
            while True:
                time.sleep(0.001)
        finally:
            stopped.set()

    toy = environment(step=spin)
    ending = asyncio.run(episode(toy, step_timeout=0.3))
    assert (ending.status, ending.cause, toy.closings) == ("timed_out", "step timed out", [1])
    until(stopped.is_set)


def test_a_step_that_ignores_cancellation_still_times_out():
    async def stubborn(self, action):
        while not self.closings:
            try:
                await asyncio.sleep(0.05)
            except asyncio.CancelledError:
                continue

    toy = environment(step=stubborn)
    assert asyncio.run(episode(toy, step_timeout=0.3)).cause == "step timed out"
    assert toy.closings == [1]


def test_a_hung_close_times_out():
    async def hang(self):
        await asyncio.Event().wait()

    assert asyncio.run(episode(environment(close=hang), step_timeout=0.3)).cause == "close timed out"


@pytest.mark.parametrize("method", ["__init__", "reset", "step", "close"])
def test_cancelling_at_any_point_closes_once(method):
    entered, release = threading.Event(), threading.Event()

    def wait(self, *_):
        entered.set()
        release.wait()
        if method == "close":
            self.closings.append(1)

    toy = environment(**{method: wait})

    async def main():
        task = asyncio.create_task(episode(toy))
        await asyncio.to_thread(entered.wait)
        task.cancel()
        await asyncio.sleep(0.01)
        release.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert toy.closings == [1]

    asyncio.run(main())


def test_plain_steps_never_queue_for_a_thread():
    barrier = threading.Barrier(100, timeout=30)
    toy = environment(step=lambda *_: ("", barrier.wait(), True))

    async def main():
        return await asyncio.gather(*(episode(toy) for _ in range(100)))

    assert sorted(ending.reward for ending in asyncio.run(main())) == list(range(100))


def test_the_built_in_parts_use_no_thread(script, monkeypatch):
    monkeypatch.setattr(user_code, "on_thread", None)
    make = user_code.inline(lambda task: ToolEnvironment(task, [calculator], number))
    ask = script([("calculator", {"expression": "3+4"})] * 2, "7")
    assert asyncio.run(run_episode(make, None, {"prompt": "?", "answer": 7}, ask, max_turns=2, step_timeout=9)).success


def test_an_episode_cannot_change_its_groups_task():
    task = {"items": [1]}
    toy = environment(__init__=lambda self, task: task["items"].clear())
    asyncio.run(run_episode(toy, None, task, agree, max_turns=1, step_timeout=30))
    assert task == {"items": [1]}


def test_the_package_imports_nothing_optional_and_a_hung_thread_lets_python_exit():
    code = """
import asyncio, sys, threading
from headrace.agents import run_episode
import headrace.agents.world
assert not {"pydantic", "jax", "grpc", "mcp", "aiohttp", "pyarrow", "reasoning_gym"} & set(sys.modules)
hang = lambda task: threading.Event().wait()
assert asyncio.run(run_episode(hang, None, {}, None, max_turns=1, step_timeout=0.01)).status == "timed_out"
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
