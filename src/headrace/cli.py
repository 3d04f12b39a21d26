"""The `headrace` command. Each subcommand imports what it needs only when it runs."""

import argparse
import gc
import importlib
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any, NoReturn

from headrace.errors import PREFIX, HeadraceError, InputError, exit_now, needs_extra, one_line

_ADDRESSES = {
    "gateway": "127.0.0.1:7700",
    "collector": "127.0.0.1:7701",
    "buffer": "127.0.0.1:7702",
    "learner": "127.0.0.1:7703",
}
_CALLS = {"gateway": ["buffer", "collector"], "collector": ["buffer", "learner"], "buffer": [], "learner": ["buffer"]}
_ENV_KWARGS = "--env.kwargs."
_SERVICE_HELP = {
    "gateway": "hosts environments, and admits outside ones (with HEADRACE_TOKEN, if set)",
    "collector": "runs inference, and turns steps into items",
    "buffer": "keeps items in the Redis at HEADRACE_REDIS_URL (default redis://127.0.0.1:6379)",
    "learner": "trains, and owns the run's config and directory",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def format_help(self) -> str:
        if not self.get_default("takes_config"):
            return super().format_help()
        with needs_extra("all"):
            from headrace import configure, flags
        return f"{super().format_help()}\npresets: {', '.join(configure.preset_names())}\n\n{flags.help_text()}\n"


def _parser() -> _Parser:
    parser = _Parser(prog="headrace", description="Reinforcement learning that keeps the learner fed.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_config(command: argparse.ArgumentParser) -> None:
        command.usage = "%(prog)s PRESET|FILE.toml [options] [--section.key VALUE ...]"
        command.add_argument("--resume", action="store_true", help="continue the run in --run-dir")
        command.set_defaults(takes_config=True)

    train = commands.add_parser("train", help="train on this machine: Redis and all four services")
    add_config(train)
    train.add_argument("--quiet", action="store_true", help="show no progress")
    train.set_defaults(run=_train)

    services = commands.add_parser("serve", help="run one service").add_subparsers(required=True, metavar="SERVICE")
    for name, text in _SERVICE_HELP.items():
        service = services.add_parser(name, help=text, description=f"The {name} {text}.")
        service.set_defaults(run=_serve, service=name)
        service.add_argument(
            "--listen", default=_ADDRESSES[name], metavar="ADDRESS", help="HOST:PORT or unix:PATH (%(default)s)"
        )
        for peer in _CALLS[name]:
            service.add_argument(
                f"--{peer}", default=_ADDRESSES[peer], metavar="TARGET", help=f"where the {peer} is (%(default)s)"
            )
        if name == "gateway":
            service.add_argument("--http", metavar="ADDRESS", help="HOST:PORT for the OpenAI-compatible endpoint")
        if name == "buffer":
            service.add_argument("--namespace", default="default", help="keeps runs that share a Redis apart")
        if name == "learner":
            add_config(service)
            service.add_argument(
                "--launched", type=float, metavar="TIME", help="the Unix time that `seconds` counts from"
            )

    score = commands.add_parser("eval", help="score a run's policy")
    score.usage = "%(prog)s RUN [options] [--env.kwargs.NAME VALUE ...]"
    score.epilog = "--env.kwargs.NAME VALUE gives the environment an argument, on top of the run's own."
    score.add_argument("run_dir", metavar="RUN", help="the run's directory")
    score.add_argument("--episodes", type=int, metavar="N", help="how many to play (20 for control, or else up to 200)")
    score.add_argument("--seed", type=int, default=0, metavar="S", help="seeds the episodes (%(default)s)")
    score.add_argument("--best", action="store_true", help="use the best checkpoint, and not the latest")
    score.add_argument("--env.id", dest="env_id", metavar="ID", help="another environment with the same spaces")
    score.add_argument("--backend", metavar="NAME", help="a robot task's physics: mujoco or motrix")
    score.add_argument("--video", action="store_true", help="film the first episode, as RUN/eval.mp4")
    score.add_argument("--tasks", metavar="SOURCE", help="an agent's tasks, in place of its held-out ones")
    score.add_argument("--base", action="store_true", help="score an agent's first model, or a frozen chunk policy")
    score.add_argument("--json", action="store_true", help="print one JSON object")
    score.set_defaults(run=_eval, takes_env_kwargs=True)

    export = commands.add_parser("export", help="write a policy as ONNX, an agent's model, or a robot's episodes")
    export.add_argument("run_dir", metavar="RUN", help="the run's directory; the model goes in RUN/export")
    export.add_argument("--best", action="store_true", help="use the best checkpoint, and not the latest")
    export.add_argument(
        "--dtype", default="float32", help="an agent's: float32, or bfloat16, which rounds small changes away"
    )
    export.set_defaults(run=_export)

    deploy = commands.add_parser("deploy", help="serve a real-time run's policy, with no learner")
    deploy.add_argument("run_dir", metavar="RUN", help="the run's directory")
    deploy.add_argument(
        "--listen", default=_ADDRESSES["gateway"], metavar="ADDRESS", help="for our client (%(default)s)"
    )
    deploy.add_argument("--openpi", metavar="ADDRESS", help="HOST:PORT for openpi's client")
    deploy.add_argument("--base", action="store_true", help="serve the frozen policy alone")
    deploy.set_defaults(run=_deploy, service="deploy")

    clone = commands.add_parser("clone", help="fit a chunk policy to demonstrations, for a real-time run's base.id")
    clone.add_argument("dataset", metavar="DATASET", help="the folder of a LeRobot v3 dataset")
    clone.add_argument("folder", metavar="FOLDER", help="a new folder for the policy")
    clone.add_argument("--horizon", type=int, default=32, metavar="H", help="actions in a chunk (%(default)s)")
    clone.add_argument("--steps", type=int, default=20_000, metavar="N", help="gradient steps (%(default)s)")
    clone.add_argument("--hidden", type=int, nargs="+", default=[128, 128], metavar="WIDTH", help="layers (128 128)")
    clone.add_argument("--observations", nargs="+", default=[], metavar="NAME", help="what the policy sees (all)")
    clone.add_argument("--seed", type=int, default=0, metavar="S", help="(%(default)s)")
    clone.set_defaults(run=_clone)
    return parser


def _config_arguments(rest: list[str]) -> tuple[str | None, dict[str, Any]]:
    from headrace import flags

    source = rest[0] if rest and not rest[0].startswith("--") else None
    return source, flags.parse(rest[source is not None :])


def _train(options: argparse.Namespace, rest: list[str], launched: float) -> int:
    with needs_extra("all"):
        from headrace.launcher.train import launch
    interrupt = launch(*_config_arguments(rest), options.resume, options.quiet, launched)[1]
    return 128 + interrupt if interrupt else 0


def _serve(options: argparse.Namespace, rest: list[str], launched: float) -> int:
    name = options.service
    settings: dict[str, Any] = {key: getattr(options, key) for key in ["listen", *_CALLS[name]]}
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its errors reach us as exceptions, and would be said twice
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or its idle threads spin, in every process
    # Imports make a great many objects and no garbage, so collecting less often shortens the start.
    gc.set_threshold(20_000, 20, 20)
    with needs_extra(name):
        from headrace import serving

        serve = importlib.import_module(
            f"headrace.services.{'env_gateway' if name == 'gateway' else name}.service"
        ).serve
        if name == "gateway":
            settings["http"] = options.http
            settings["token"] = os.environ.pop("HEADRACE_TOKEN", "").strip() or None
        if name == "buffer":
            settings["redis_url"] = os.environ.get("HEADRACE_REDIS_URL") or "redis://127.0.0.1:6379"
            settings["namespace"] = options.namespace
        if name == "learner":
            from headrace import run_setup

            settings["run"], settings["config"] = run_setup.create_or_resume(*_config_arguments(rest), options.resume)
            settings["launched"] = options.launched or launched
        serving.run(partial(serve, **settings))
    return 0


def _eval(options: argparse.Namespace, rest: list[str], launched: float) -> int:
    with needs_extra("all"):
        from headrace import compilation, flags
        from headrace.evaluation import evaluate
    for word in rest:
        if word.startswith("--") and not word.startswith(_ENV_KWARGS):
            raise InputError(f"unknown argument {word!r}")
    env_kwargs = {key.split(".", 2)[2]: value for key, value in flags.parse(rest).items()}
    compilation.use_persistent_cache()
    if options.video:  # a viewer that found no OpenGL raises again as it is freed, which would bury our one line
        sys.unraisablehook = lambda _: None
    names = "episodes", "seed", "best", "env_id", "backend", "video", "tasks", "base"
    with redirect_stdout(sys.stderr):  # what an environment prints, as pygame does, must not spoil the JSON
        scores = evaluate(options.run_dir, env_kwargs=env_kwargs, **{name: getattr(options, name) for name in names})
    print(json.dumps(scores) if options.json else "\n".join(_lines(scores)))
    return 0


def _lines(scores: dict[str, Any]) -> Iterator[str]:
    for name, value in scores.items():
        if isinstance(value, dict):
            yield f"{name}:"
            yield from (f"  {line}" for line in _lines(value))
        else:
            yield f"{name}: {value if isinstance(value, str) else format(value, 'g')}"


def _export(options: argparse.Namespace, rest: list[str], launched: float) -> int:
    with needs_extra("learner"):
        from headrace.exporting import export
    print(export(options.run_dir, best=options.best, dtype=options.dtype))
    return 0


def _deploy(options: argparse.Namespace, rest: list[str], launched: float) -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with needs_extra("realtime"):
        from headrace import serving
        from headrace.chunks import server
        from headrace.chunks.policy import ChunkPolicy
        from headrace.realtime_config import RealtimeConfig
        from headrace.run_dir import RunDir
    token = os.environ.pop("HEADRACE_TOKEN", "").strip() or None
    run, checkpoint = RunDir.checkpoint_of(options.run_dir)
    if not isinstance(config := run.config(), RealtimeConfig):
        raise InputError("only a real-time run is served: use headrace export for this one")
    policy, weights = ChunkPolicy.load(config, checkpoint)
    settings = {"listen": options.listen, "websocket": options.openpi, "token": token}
    serving.run(partial(server.serve, policy=policy, weights=None if options.base else weights, **settings))
    return 0


def _clone(options: argparse.Namespace, rest: list[str], launched: float) -> int:
    with needs_extra("realtime"):
        from headrace.chunks.cloning import clone
    names = "horizon", "steps", "hidden", "observations", "seed"
    fit = clone(options.dataset, options.folder, **{name: getattr(options, name) for name in names})
    errors = ", ".join(f"{error:.3g}" for error in fit["error"])
    print(
        f"cloned {fit['episodes']:,} episodes into {options.folder}; the RMS error of each part of an action: {errors}"
    )
    return 0


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    launched = time.time()
    sys.path.append(os.getcwd())  # noqa: PTH109  (so that `module:factory` may name a file here)
    serving = False
    try:
        options, rest = _parser().parse_known_args(arguments)
        serving = hasattr(options, "service")
        if rest and not (hasattr(options, "takes_config") or hasattr(options, "takes_env_kwargs")):
            raise InputError(f"unknown argument {rest[0]!r}")
        status = options.run(options, rest, launched)
    except HeadraceError as error:
        print(f"{PREFIX}{one_line(error)}", file=sys.stderr)
        status = error.status
    except KeyboardInterrupt:
        status = 130
    if serving:
        exit_now(status)
    sys.exit(status)
