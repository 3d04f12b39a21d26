"""`transformers` is the oracle: for logits, for chat templates, and for what `export` writes."""

import json

import numpy as np
import pytest
from toy_models import SMOLLM, copy_of, logits_of, nudged

from headrace.agent_config import Model
from headrace.llm import export
from headrace.llm.chat_format import ChatFormat
from headrace.llm.model import LanguageModel

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED_ON = {"original_max_position_embeddings": 64}
GEMMA = {"head_dim": 16, "sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 20}
# In the keys of the files on the Hub, which are older than those that `transformers` saves.
FAMILIES = {
    "llama": {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": LLAMA3 | TRAINED_ON},
    "llama with biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "rope_scaling": {"type": "yarn", "factor": 4.0} | TRAINED_ON},
    "gemma3": {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}} | GEMMA,
    "gemma3 with a cap": {"model_type": "gemma3_text", "final_logit_softcapping": 2.0, "rope_theta": 300.0} | GEMMA,
}
TOKENS = np.random.default_rng(0).integers(3, 90, 40).tolist()


def randomised(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def saved(path, keys, **options):
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(SIZES | keys))
    model = randomised(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(path)))
    model.save_pretrained(path, **options)
    return model


def theirs(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def ours(path, tokens=TOKENS):
    model = LanguageModel(Model(id=str(path)))
    return logits_of(model, model.load_base(0), tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_for_each_family_in_both_forms_of_its_config(family, tmp_path):
    expected = theirs(saved(tmp_path, FAMILIES[family], max_shard_size="30kB"))
    assert (tmp_path / "model.safetensors.index.json").exists()
    np.testing.assert_allclose(ours(tmp_path), expected, atol=2e-4)
    (tmp_path / "config.json").write_text(json.dumps(SIZES | FAMILIES[family]))
    np.testing.assert_allclose(ours(tmp_path), expected, atol=2e-4)


def test_the_text_model_of_a_gemma_that_also_sees_images(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=SIZES | GEMMA, vision_config=vision)
    model = randomised(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    np.testing.assert_allclose(ours(tmp_path), theirs(model), atol=2e-4)


@pytest.mark.slow
def test_the_real_smollm_has_the_same_tokens_and_logits():
    messages = [
        {"role": "user", "content": "Wie heißt Köln auf Englisch? 🙂"},
        {"role": "assistant", "content": "Cologne"},
    ]
    messages.append({"role": "user", "content": " And 12 + 30?\n"})
    chat, tokenizer = ChatFormat(Model(id=SMOLLM)), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokens = chat.encode(chat.render(messages))
    assert tokens == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert chat.stops == [tokenizer.eos_token_id]
    expected = theirs(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32), tokens)
    np.testing.assert_allclose(ours(SMOLLM, tokens), expected, atol=2e-3)


def test_tools_are_rendered_as_transformers_does(tmp_path):
    template = """{%- for tool in tools or [] %}{{ tool | tojson(indent=1) }}{% endfor %}{{ eos_token }}
    {% for m in messages %}
      {% if m.role == "system" %}{% continue %}{% endif %}
      {%- generation %}{{ m.content }}{% endgeneration %}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}
      {% endfor %}
    {% endfor %}{{ mood }}"""
    path = copy_of("calculator", tmp_path, template)
    tools = [{"type": "function", "function": {"name": "größe", "description": "a < b", "parameters": {}}}]

    def talk(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "größe", "arguments": arguments}}
        return [{"role": "system", "content": "s"}, {"role": "assistant", "content": "a", "tool_calls": [call]}]

    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    expected = tokenizer.apply_chat_template(talk({"z": "é", "a": 1}), tools, tokenize=False, mood="glad")
    chat = ChatFormat(Model(id=path, template_kwargs={"mood": "glad"}))
    assert chat.render(talk('{"z":"é","a":1}'), tools) == expected


@pytest.mark.parametrize(("family", "rank"), [("llama", 4), ("qwen2", 0), ("qwen3", 4), ("gemma3", 4), ("gemma3", 0)])
def test_an_export_loads_with_the_trained_logits(family, rank, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_SHARD_BYTES", 40_000 if rank else 10**9)
    saved(tmp_path / "base", FAMILIES[family])
    model = LanguageModel(Model(id=str(tmp_path / "base"), lora_rank=rank))
    trained = nudged(model.first_trained(0))
    export.write(model, export.merged(model, trained), tmp_path / "export", "float32")
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    expected = logits_of(model, model.load_base(0) | trained, TOKENS)
    assert np.abs(expected - ours(tmp_path / "base")).max() > 0.1
    np.testing.assert_allclose(theirs(loaded), expected, atol=5e-4)
