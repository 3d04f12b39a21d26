"""`headrace train` and `headrace.train`."""

import fcntl
import importlib.util
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace import configure, run_setup
from headrace.errors import HeadraceError, InputError, needs_extra
from headrace.launcher import children
from headrace.launcher.children import Children
from headrace.launcher.display import Display, describe
from headrace.launcher.ring import Ring
from headrace.run_dir import RunDir

if TYPE_CHECKING:
    from headrace.policy import Policy

_POLL_SECONDS = 0.05
_CHECKPOINT_SECONDS = 60.0
_NEEDED = "jax", "flax", "optax", "orbax", "redis", "uvloop", "rich"


@dataclass(frozen=True)
class Result:
    run_dir: Path
    summary: dict[str, Any]
    """What summary.json holds."""

    def policy(self, best: bool = False) -> "Policy":
        from headrace.policy import load_policy

        return load_policy(self.run_dir, best=best)


def train(
    source: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    /,
    *,
    resume: bool = False,
    quiet: bool = False,
    **more_overrides: Any,
) -> Result:
    """Runs a preset or a TOML file to its end. Ctrl-C saves a checkpoint, and then raises as usual.

    Overrides may be dotted or nested: `train("ppo", {"env.id": "Hopper-v5"}, stop={"seconds": 60})`.

    Raises:
        InputError: The config cannot work. Nothing was changed.
        HeadraceError: A service failed.
    """
    keys = configure.flatten(overrides or {}) | configure.flatten(more_overrides)
    result, interrupt = launch(source, keys, resume, quiet, time.time())
    if interrupt:
        signal.raise_signal(interrupt)
    return result


def launch(
    source: str | Path | None, overrides: configure.Keys, resume: bool, quiet: bool, launched: float
) -> tuple[Result, int | None]:
    """The result, and the signal that interrupted the run, if one did."""
    with needs_extra("all"):
        for module in _NEEDED:
            if not importlib.util.find_spec(module):
                raise ModuleNotFoundError(name=module)
    if resume:
        run = run_setup.locate(source, overrides)
        run.read_manifest()
    else:
        run, config = run_setup.create(source, overrides)

    with run.manifest.open() as lock, _signals() as signals:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"the run in {run.path} is still going") from None
        before = {path: path.read_bytes() for path in (run.manifest, run.config_file, run.summary) if path.exists()}
        earlier = run.read_summary()
        if resume:
            config = run_setup.resume(run, source, overrides)
        display = Display(run, config, quiet)

        def outcome() -> dict[str, Any]:
            """The learner's summary or, if it did not live to write one, what is known without it."""
            if (summary := run.read_summary()) != earlier:
                return summary
            return (earlier or _bare_summary(launched)) | (display.latest or {}) | {"stop_reason": "interrupted"}

        try:
            with display, Children(run.logs, [lock.fileno()]) as family:
                _supervise(Ring(family, run, config, launched, resume), run, display, signals)
        except HeadraceError as error:
            if display.latest or (run.episodes.exists() and not resume) or not isinstance(error, InputError):
                run.write_summary(outcome() | {"stop_reason": "failed", "error": str(error)})
            elif resume:  # refused before any update, so the run is left as it was found
                for path, contents in before.items():
                    path.write_bytes(contents)
            else:
                run.discard()
            raise
        finally:
            run.gateway.unlink(missing_ok=True)
            run.endpoint.unlink(missing_ok=True)
        run.write_summary(summary := outcome())
        display.say(f"stopped ({summary['stop_reason']}): {describe(summary)}")
    return Result(run.path, summary), signals[0] if signals else None


def _supervise(ring: Ring, run: RunDir, display: Display, signals: list[int]) -> None:
    """Returns when the learner has finished. If any child fails, the learner still saves a checkpoint."""
    run.gateway.write_text(ring.gateway + "\n")
    display.say(f"training in {run.path}")
    if not ring.gateway.startswith("unix:"):
        display.say(f"outside environments can connect to {ring.gateway}")
    if ring.samples_on_cpu:
        display.say("the learner has the TPU, so the sampler runs on the CPU: see docs/agents.md")
    if ring.endpoint:
        run.endpoint.write_text(ring.endpoint + "\n")
        display.say(f"agent harnesses can open sessions at {ring.endpoint}")
    while not signals and all(child.running for child in ring.children):
        time.sleep(_POLL_SECONDS)
        display.refresh()

    finished = ring.learner.process.returncode == 0
    failed = None if finished else next((child for child in ring.children if not child.running), None)
    deadline = time.monotonic() + _CHECKPOINT_SECONDS
    children.stop([ring.learner], 0)
    if signals:
        display.say("saving a checkpoint (Ctrl-C again to quit without it)")
    while ring.learner.running and not _insisted(signals) and time.monotonic() < deadline:
        time.sleep(0.01)
    display.refresh()
    if not _insisted(signals):
        ring.stop(10 if finished else 1)
    if not failed and (ring.learner.process.returncode or 0) > 0:
        failed = ring.learner
    if failed:
        raise failed.failure()


def _insisted(signals: list[int]) -> bool:
    """Only a second Ctrl-C counts: a closing terminal, or a job's end, may send several other signals."""
    return signals.count(signal.SIGINT) > 1


@contextmanager
def _signals() -> Iterator[list[int]]:
    """Collects the signals that ask us to stop, instead of letting them act."""
    heard: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    if numbers and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda number, _: heard.append(number)) for number in numbers}
    try:
        yield heard
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _bare_summary(launched: float) -> dict[str, Any]:
    counts = "env_steps", "episodes", "updates", "max_staleness_trained", "compilations_after_warm_up"
    zeros = dict.fromkeys((*counts, "steps_per_second", "episodes_per_second", "learner_busy"), 0)
    ledger = {"produced": 0, "trained": 0, "pending": 0, "dropped": {}}
    return {"seconds": time.time() - launched, "mean_return": None, "ledger": ledger} | zeros
