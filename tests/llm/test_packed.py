from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_models import copy_of, logits_of, nudged

from headrace.agent_config import Model
from headrace.errors import InputError
from headrace.llm import cached, packed
from headrace.llm.model import LanguageModel

RANDOM = np.random.default_rng(0)


def tiny(**settings):
    model = LanguageModel(Model(id="headrace:letters", random_weights=True, **settings))
    return model, nudged(model.first_trained(0))


def attention_inputs(length, width):
    sequence = jnp.array([np.sort(np.random.default_rng(1).integers(0, 4, length))])
    return sequence, *(jnp.array(RANDOM.normal(0, 0.5, (1, length, heads, width)), "float32") for heads in (4, 2, 2))


def oracle(sequence, query, key, value, window):
    same = (sequence[:, :, None] == sequence[:, None, :])[:, None]
    local = window and (window - 1, 0)
    return jax.nn.dot_product_attention(query, key, value, mask=same, is_causal=True, scale=1, local_window_size=local)


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize(
    ("kernel", "length", "width"), [(packed.plain, 1100, 8), (partial(packed.splash, interpret=True), 256, 128)]
)
def test_a_kernel_and_its_gradient_match_jax_own_attention(kernel, length, width, window):
    sequence, *arrays = attention_inputs(length, width)

    def outcome(attend):
        return jax.jit(jax.value_and_grad(lambda arrays: jnp.sin(attend(sequence, *arrays, window)).mean(-1).sum()))(
            arrays
        )

    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-3), outcome(kernel), outcome(oracle))


def test_the_gradient_of_the_tpu_kernel_lowers_for_a_tpu():
    sequence, *arrays = attention_inputs(512, 128)
    gradient = jax.jit(jax.grad(lambda arrays: packed.splash(sequence, *arrays, None).sum()))
    traced = gradient.trace([array.astype("bfloat16") for array in arrays])
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_fused_attention_is_refused_on_a_cpu():
    with pytest.raises(InputError, match="no fused kernel here"):
        packed.choose_kernel(tiny(attention="fused")[0])


def test_bfloat16_is_close_to_float32_and_its_weights_survive_the_wire():
    (full, weights), (half, _) = tiny(), tiny(dtype="bfloat16")
    received = half.loads(half.dumps(weights))
    assert {array.dtype for array in received.values()} == {jnp.dtype("bfloat16")}
    gap = np.abs(logits_of(half, received, list(range(30))) - logits_of(full, weights, list(range(30)))).max()
    assert 1e-5 < gap < 0.05


def test_chunks_and_remat_change_neither_log_probabilities_nor_their_gradient(monkeypatch):
    model, weights = tiny()
    tokens, targets = RANDOM.integers(0, 32, (1, 256)), RANDOM.integers(0, 32, 256)
    targets, wanted = jnp.array(targets), jnp.array(RANDOM.random(256) < 0.3)

    def outcome(remat):
        def total(weights):
            decoder = model.decoder(weights)
            hidden = packed.hidden_states(decoder, tokens, np.arange(256)[None], remat=remat)
            scores = packed.log_probs(decoder, hidden, targets, wanted, 0.7)
            return (scores * np.linspace(0, 1, 256)).mean(), scores

        return jax.jit(jax.value_and_grad(total, has_aux=True))(weights)

    whole = outcome(False)
    expected = jax.nn.log_softmax(logits_of(model, weights, tokens[0]) / 0.7)[np.arange(256), targets] * wanted
    np.testing.assert_allclose(whole[0][1], expected, atol=1e-5)
    monkeypatch.setattr(packed, "_CHUNK_LOGITS", 1)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), outcome(True), whole)


@pytest.mark.parametrize("vocabulary", [7, 1000])
def test_tokens_are_drawn_with_their_probabilities(vocabulary):
    logits, draws = RANDOM.normal(0, 2, vocabulary).astype(np.float32), 40_000
    logits[[0, 3, -1]] = -1e9
    noise = RANDOM.random((draws, 2), np.float32)
    noise[:2] = [[0], [1 - 2**-24]]
    tokens, log_probs = jax.jit(cached.draw)(np.tile(logits, (draws, 1)), noise, 0.8)
    expected = np.asarray(jax.nn.log_softmax(logits / 0.8))
    np.testing.assert_allclose(log_probs, expected[tokens], atol=1e-4)
    counts, means = np.bincount(tokens, minlength=vocabulary), draws * np.exp(expected)
    assert not counts[[0, 3, -1]].any()
    assert (np.abs(counts - means) < 5 * np.sqrt(means) + 3).all()
    assert (cached.draw(logits[None], noise[2:3], 0.0)[0] == logits.argmax()).all()


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gpt2"}, "model type 'gpt2' is not supported"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope type 'longrope'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": 128}, "does not fit its config.json"),
        ({"num_hidden_layers": 3}, "lack the weight layers.2"),
    ],
)
def test_a_model_that_cannot_work_is_refused_by_name(config, named, tmp_path):
    with pytest.raises(InputError, match=named):
        LanguageModel(Model(id=copy_of("calculator", tmp_path, **config))).load_base(0)
