"""onnxruntime must act as the JAX policy does, on other observations and batch sizes than the export's own check."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from gymnasium import spaces as gym
from harness import ROOT
from toy_envs import Copy

from headrace import algorithms, configure, plugins, trees
from headrace.deploy import files, operators
from headrace.envs.gymnasium_slots import stack
from headrace.errors import HeadraceError, InputError
from headrace.policy import Policy
from headrace.spaces import Privileged, Spaces

# 35 is a multiple of the first sizes that might stand for the batch.
SEEN = gym.Box(-5, 5, (35,))
TORQUES = gym.Box(np.float32([10, -np.inf, 0]), np.float32([50, np.inf, np.inf]))
BOXES = Spaces(gym.Dict(policy=SEEN, critic=Privileged(-1, 1, (2,))), TORQUES)
MIXED = Spaces(Copy.observation_space, gym.Dict({**Copy.action_space, "grip": gym.Box(0, 9, (2,), np.uint8)}))


def untrained(spaces, **keys):
    """A run of outside environments, with weights of which none is trivial."""
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    config, random = configure.build({"env.count": 0, "network.hidden": [8, 8]} | keys), np.random.default_rng(0)

    def draw(path, like):
        name = jax.tree_util.keystr(path)
        low, high = (0.5, 2) if "variance" in name or "statistics" in name else (-0.5, 0.5)
        return np.float32(random.uniform(low, high, like.shape) * ("random" not in name))

    weights = jax.tree.map_with_path(draw, algorithms.build(config, spaces).actor.shapes())
    return Policy(config, spaces, trees.flatten(weights), updates=3)


def exported(policy, folder):
    """The model's operators, once it is known to be valid and right."""
    files.write(policy, folder / "export")
    model, spaces = onnx.load(folder / "export" / "policy.onnx"), policy.spaces
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, model.opset_import[0].version) == (7, 13)
    spaces.observation_space.seed(1)
    observations = stack(spaces.sensed, [spaces.observation_space.sample() for _ in range(64)])
    with jax.default_matmul_precision("highest"):
        expected = policy.act(observations)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = {key if len(observations) > 1 else "obs": array[:9] for key, array in observations.items()}
    for action, (key, wanted) in zip(session.run(list(expected), feed), expected.items(), strict=True):
        assert (action.dtype, action.shape) == (wanted.dtype, wanted[:9].shape), key
        np.testing.assert_allclose(action, wanted[:9], rtol=1e-4, atol=1e-4)
    assert any(np.ptp(wanted[:9], axis=0).any() for wanted in expected.values())
    return [node.op_type for node in model.graph.node]


def test_a_plain_policy_is_its_layers_and_nothing_more(tmp_path):
    layer = ["MatMul", "Add", "Elu"]
    normalise, scale = ["Sub", "Div", "Max", "Min"], ["Mul", "Add", "Max", "Min"]
    policy = untrained(BOXES, network__activation="elu")
    assert exported(policy, tmp_path) == [*normalise, *layer, *layer, "MatMul", "Add", *scale, "Identity"]

    manifest = json.loads((tmp_path / "export" / "manifest.json").read_text(), parse_constant=pytest.fail)
    seen = {"name": "obs", "path": ["policy"], "dtype": "float32", "shape": ["batch", 35], "low": -5, "high": 5}
    assert manifest["inputs"] == [seen]
    assert [(out["name"], out["low"], out["high"]) for out in manifest["outputs"]] == [
        ("action", [10, None, 0], [50, None, None])
    ]
    assert (manifest["format"], manifest["updates"], manifest["env_id"], manifest["environment"]) == (1, 3, None, None)
    assert manifest["check"]["largest_difference"] < 1e-3


@pytest.mark.parametrize(
    ("algorithm", "network"),
    [
        ("sac", {"network__activation": "silu", "network__layer_norm": True}),
        ("td3", {"network__activation": "relu"}),
        ("flashsac", {"network__normalise": False}),
    ],
)
def test_off_policy_actors_lose_their_exploration(algorithm, network, tmp_path):
    used = exported(untrained(BOXES, algorithm__name=algorithm, **network), tmp_path)
    assert "Tanh" in used
    assert not {"Exp", "Log", "Erf"} & set(used)


def test_every_kind_of_space(tmp_path):
    used = exported(untrained(MIXED, algorithm__name="appo"), tmp_path)
    assert {used[at - 1] for at, operator in enumerate(used) if operator == "ArgMax"} == {"Gather"}  # and no noise


def test_the_examples_network_and_algorithm(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    own = {"network__factory": "residual_network:Residual", "algorithm__name": "reinforce:Reinforce"}
    exported(untrained(Spaces(SEEN, gym.Discrete(4, start=-1)), **own), tmp_path)


def with_network(monkeypatch, factory, spaces=BOXES):
    load = plugins.load
    monkeypatch.setattr(plugins, "load", lambda path, key: factory if path == "own:network" else load(path, key))
    return untrained(spaces, network__factory="own:network")


class Assorted(nnx.Module):
    def __init__(self, example, outputs, rngs):
        self.convolve = nnx.Conv(2, 4, (3, 2), (1, 2), rngs=rngs)
        self.embed = nnx.Embed(4, 1, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.output = nnx.Linear(18, outputs, rngs=rngs)

    def __call__(self, features):
        x = jax.checkpoint(jax.nn.gelu)(self.convolve(features.images["obs"] / 255))
        x = nnx.max_pool(x, (2, 2), (2, 2)) + nnx.avg_pool(x, (3, 3), (2, 2), "SAME")
        x = jax.nn.softplus(self.attend(x.reshape(len(x), -1, 4))) + x[:, 0, :1]
        x = jnp.stack([x.max(1), jax.nn.leaky_relu(x.min(1) - 1), jax.nn.gelu(x[:, -1], approximate=False)], axis=1)
        x = jnp.pad(x[:, :, ::2].reshape(len(x), -1), [(0, 0), (1, 2)]).repeat(2, axis=1)[:, 2:]
        return self.output(jnp.concatenate([x, self.embed(x[:, 1:5].argmax(1)), jnp.ones((len(x), 1))], axis=1))


def test_a_network_of_assorted_layers(tmp_path, monkeypatch):
    policy = with_network(monkeypatch, Assorted, Spaces(gym.Box(0, 255, (8, 8, 2), np.uint8), TORQUES))
    assert {"Conv", "MaxPool", "AveragePool", "Einsum"} <= set(exported(policy, tmp_path))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda x: jax.lax.cumsum(x, 1), "the JAX primitive 'cumsum'"),
        (lambda x: x + np.arange(len(x), dtype=np.float32)[:, None], "rows of a batch differently"),
    ],
)
def test_what_cannot_be_translated_is_named(layer, message, tmp_path, monkeypatch):
    policy = with_network(monkeypatch, lambda _, width, rngs: nnx.Sequential(lambda x: layer(x.vector[:, :width])))
    with pytest.raises(InputError, match=message):
        files.write(policy, tmp_path / "export")


def test_a_wrong_translation_is_caught(tmp_path, monkeypatch):
    monkeypatch.setitem(operators._RULES, "elu", operators._RULES["relu"])
    with pytest.raises(HeadraceError, match="action differs from the policy's"):
        files.write(untrained(BOXES, network__activation="elu"), tmp_path / "export")
    assert not (tmp_path / "export").exists()
