"""Makes the models in presets/models. `python -m headrace.demos.make_models` takes a few minutes on two cores.

A stored run may hold only adapters for one of these, so a model that changes needs a new name.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from headrace.agent_config import Model
from headrace.algorithms import packing
from headrace.chat import Message
from headrace.demos import arithmetic
from headrace.llm import export, packed
from headrace.llm.chat_format import ChatFormat
from headrace.llm.model import LanguageModel, Weights

_SHELF = Path(__file__).parent.parent / "presets" / "models"
_STEPS, _ROWS, _LENGTH = 3000, 16, 128
_CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_theta": 10000.0,
    "max_position_embeddings": 8192,
}
_LETTERS_TEMPLATE = """\
{% for message in messages %}{{ message.content }}{{ eos_token if message.role == "assistant" else "\\n" }}{% endfor %}
"""
_CALCULATOR_TEMPLATE = """\
{% if tools %}<|tools|>{{ tools | map(attribute="function.name") | join(" ") }}<|end|>{% endif %}
{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{% for call in message.tool_calls %}
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}
"""


def _write_text_files(folder: Path, tokenizer: Tokenizer, template: str, end: str, **config: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "chat_template.jinja").write_text(template)
    files = {
        "config.json": _CONFIG
        | config
        | {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": tokenizer.token_to_id(end)},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end},
    }
    for name, record in files.items():
        (folder / name).write_text(json.dumps(record, indent=2) + "\n")


def letters(folder: Path) -> None:
    """One token for each lower-case letter, and no weights."""
    special = ["<pad>", "<s>", "</s>"]
    tokenizer = Tokenizer(
        models.BPE({token: n for n, token in enumerate([*special, *"abcdefghijklmnopqrstuvwxyz \n0"])}, [])
    )
    tokenizer.add_special_tokens(special)
    tokenizer.decoder = decoders.Fuse()
    _write_text_files(folder, tokenizer, _LETTERS_TEMPLATE, "</s>", tie_word_embeddings=False)


def calculator(folder: Path) -> None:
    """Trained to imitate `arithmetic.careless_episode`."""
    with tempfile.TemporaryDirectory() as draft:
        _write_text_files(
            Path(draft), _calculator_tokenizer(), _CALCULATOR_TEMPLATE, "<|end|>", tie_word_embeddings=True
        )
        settings = Model(id=draft, random_weights=True, dtype="float32")
        model = LanguageModel(settings)
        weights = jax.device_get(_imitate(model, ChatFormat(settings)))
        shutil.rmtree(folder, ignore_errors=True)
        export.write(model, weights.items(), folder, "bfloat16")


def _calculator_tokenizer() -> Tokenizer:
    """Byte-level BPE. Digits and operators stay single, and the fixed parts of a tool call become a token each."""
    tokenizer = Tokenizer(models.BPE())
    alone = pre_tokenizers.Split(Regex(r"[0-9+*-]|plus|minus|times"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([alone, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    special = [f"<|{name}|>" for name in ("end", "tools", "system", "user", "assistant", "tool")]
    texts = ["calculator"] * 10
    for message in (message for seed in range(1000) for message in arithmetic.careless_episode(seed)):
        texts += [
            message["content"],
            *(f"<tool_call>{_call_text(call)}</tool_call>" for call in message.get("tool_calls", ())),
        ]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts,
        trainers.BpeTrainer(vocab_size=384, special_tokens=special, initial_alphabet=alphabet, show_progress=False),
    )
    return tokenizer


def _call_text(call: Message) -> str:
    return json.dumps(call["function"] | {"arguments": json.loads(call["function"]["arguments"])})


def _batches(chat: ChatFormat) -> Iterator[Any]:
    """[3, rows, length]: tokens, positions, and the tokens that follow, or -1 for padding."""
    episodes = (
        chat.encode(chat.render(arithmetic.careless_episode(seed), arithmetic.TOOLS, prompt=False)) for seed in count()
    )
    while True:
        chosen = list(islice(episodes, 1000))
        rounds = packing.pack([len(tokens) - 1 for tokens in chosen], [_LENGTH])
        rows = np.zeros((3, len(rounds), _LENGTH), np.int32) - np.array([0, 0, 1], np.int32)[:, None, None]
        for index, round in enumerate(rounds):
            columns = [
                (tokens[:-1], range(len(tokens) - 1), tokens[1:]) for tokens in map(chosen.__getitem__, round.rows[0])
            ]
            joined = np.concatenate(columns, axis=1)
            rows[:, index, : joined.shape[1]] = joined
        order = np.random.default_rng(0).permutation(len(rounds))
        yield from (rows[:, order[start : start + _ROWS]] for start in range(0, len(order) - _ROWS + 1, _ROWS))


def _imitate(model: LanguageModel, chat: ChatFormat) -> Weights:
    optimiser = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(optax.warmup_cosine_decay_schedule(0, 4e-3, 100, _STEPS), weight_decay=0.1),
    )

    def loss(weights: Weights, batch: jax.Array) -> jax.Array:
        decoder, following = model.decoder(weights), batch[2].ravel()
        hidden = packed.hidden_states(decoder, batch[0], batch[1])
        return -packed.log_probs(decoder, hidden, following, following >= 0, 1.0).sum() / (following >= 0).sum()

    @jax.jit
    def step(weights: Weights, state: Any, batch: jax.Array) -> Any:
        value, gradient = jax.value_and_grad(loss)(weights, batch)
        change, state = optimiser.update(gradient, state, weights)
        return optax.apply_updates(weights, change), state, value

    weights: Weights = model.first_trained(0)
    state = optimiser.init(weights)
    for number, batch in enumerate(islice(_batches(chat), _STEPS)):
        weights, state, value = step(weights, state, batch)
        if number % 250 == 0:
            print(f"step {number}: loss {value:.4f}", file=sys.stderr)
    return weights


if __name__ == "__main__":
    letters(_SHELF / "letters")
    calculator(_SHELF / "calculator")
