"""`headrace export`."""

import shutil
from pathlib import Path

from headrace import checkpoints
from headrace.agent_config import AgentConfig
from headrace.chunks.archive import Archive
from headrace.chunks.shapes import Shapes
from headrace.errors import InputError, needs_extra
from headrace.policy import Policy
from headrace.realtime_config import RealtimeConfig
from headrace.run_dir import RunDir


def export(run: str | Path, *, best: bool = False, dtype: str = "float32") -> Path:
    """Writes a run's policy to `RUN/export`, in place of any earlier export, and returns that folder.

    A control run gives `policy.onnx`, checked against the policy, and `manifest.json`. An agent run gives its model
    with any adapters merged in; `bfloat16` halves that, but rounds away changes below 0.2% of a weight. A real-time run
    gives its episodes, as a LeRobot dataset.
    """
    if dtype not in ("float32", "bfloat16"):
        raise InputError(f"dtype must be float32 or bfloat16, not {dtype!r}")
    run_dir, checkpoint = RunDir.checkpoint_of(run, best)
    draft = run_dir.path / ".export.draft"
    shutil.rmtree(draft, ignore_errors=True)
    if isinstance(config := run_dir.config(), AgentConfig):
        from headrace.llm import export as model_files
        from headrace.llm.model import LanguageModel

        model = LanguageModel(config.model)
        model_files.write(model, model_files.merged(model, checkpoints.load_weights(checkpoint)), draft, dtype)
    elif dtype != "float32":
        raise InputError("this run is exported only as float32")
    elif isinstance(config, RealtimeConfig):
        with needs_extra("realtime"):
            from headrace.chunks import dataset
        spaces = checkpoints.load_notes(checkpoint).spaces
        assert spaces
        dataset.write(config, Shapes(spaces), Archive(run_dir.episodes), draft)
    else:
        with needs_extra("deploy"):
            from headrace.deploy import files
        files.write(Policy.load(config, checkpoint), draft)
    if run_dir.export.exists():
        shutil.rmtree(run_dir.export)
    return draft.rename(run_dir.export)
