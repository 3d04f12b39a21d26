"""`headrace export`."""

import shutil
from pathlib import Path

from headrace import checkpoints
from headrace.agent_config import AgentConfig
from headrace.errors import InputError
from headrace.llm import export as files
from headrace.llm.model import LanguageModel
from headrace.run_dir import RunDir


def export(run: str | Path, *, best: bool = False, dtype: str = "float32") -> Path:
    """Writes an agent run's model to `RUN/export`, in place of any earlier export, and returns that folder.

    Adapters are merged in. `bfloat16` halves the size, but rounds away changes below 0.2% of a weight.
    """
    if dtype not in ("float32", "bfloat16"):
        raise InputError(f"dtype must be float32 or bfloat16, not {dtype!r}")
    run_dir, checkpoint = RunDir.checkpoint_of(run, best)
    if not isinstance(config := run_dir.config(), AgentConfig):
        raise InputError("only a language model can be exported: load a control policy with headrace.load_policy")
    model, draft = LanguageModel(config.model), run_dir.path / ".export.draft"
    shutil.rmtree(draft, ignore_errors=True)
    files.write(model, files.merged(model, checkpoints.load_weights(checkpoint)), draft, dtype)
    if run_dir.export.exists():
        shutil.rmtree(run_dir.export)
    return draft.rename(run_dir.export)
