"""Finding a model's files."""

import functools
import json
from importlib import resources
from pathlib import Path
from typing import Any

from headrace.agent_config import Model
from headrace.errors import InputError, needs_extra, one_line

BUILT_IN = "headrace:"
TEXT_FILES = [
    *("config.json", "generation_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
]
_WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]


def locate(model: Model, weights: bool = False) -> Path:
    """The model's folder. One from the Hub is downloaded first: all but its weights, unless those are wanted."""
    if model.id.startswith(BUILT_IN):
        shelf = Path(str(resources.files("headrace"))) / "presets" / "models"
        known = {BUILT_IN + folder.name: folder for folder in sorted(shelf.iterdir())}
        if model.id not in known:
            raise InputError(f"model.id: Headrace comes with {' and '.join(known)}, but not {model.id}")
        return known[model.id]
    if Path(model.id).is_dir():
        return Path(model.id)
    return _download(model.id, model.revision, weights)


def pinned(model: Model) -> Model:
    """With the commit that its revision stands for now, if it is from the Hub."""
    if model.id.startswith(BUILT_IN) or Path(model.id).is_dir():
        return model
    return model.model_copy(update={"revision": locate(model).name})


@functools.cache
def _download(name: str, revision: str | None, weights: bool) -> Path:
    with needs_extra("collector"):
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars
    try:
        patterns = TEXT_FILES + _WEIGHT_FILES * weights
        with disable_progress_bars():  # or each start would show them, even with every file in the cache
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:
        reason = one_line(error)[:300]
        raise InputError(f"model.id: {name!r} is no folder, and Hugging Face did not give it: {reason}") from None


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    """Empty if the file is neither there nor required."""
    if not required and not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"model.id: cannot read {path}: {one_line(error)}") from None
    if not isinstance(record, dict):
        raise InputError(f"model.id: {path} is not a JSON object")
    return record


def weight_files(folder: Path) -> list[Path]:
    if index := read_json(folder / "model.safetensors.index.json", required=False):
        return sorted({folder / name for name in index.get("weight_map", {}).values()})
    if not (folder / "model.safetensors").exists():
        raise InputError(f"model.id: {folder} has no model.safetensors, and no other format is read")
    return [folder / "model.safetensors"]
