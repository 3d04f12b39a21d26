"""A small chunk policy that was cloned from demonstrations, and its folder."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from google.protobuf import json_format
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from headrace import config, trees
from headrace.chunks.identity import WEIGHTS_FILE
from headrace.chunks.shapes import shrink
from headrace.codec import Array
from headrace.errors import InputError, one_line
from headrace.models import normaliser
from headrace.models.actor import Weights
from headrace.models.features import Encoder
from headrace.models.networks import Network
from headrace.spaces import Spaces
from headrace.v1 import space_pb2

FORMAT, IMAGE_SIDE, _NOTES_FILE = 1, 64, "policy.json"


class ClonedPolicy:
    """Observation in, chunk out, with no token. In `spaces`, images are shrunk, and an action is a whole chunk."""

    weights: Weights

    def __init__(self, spaces: Spaces, rate_hz: float, hidden: tuple[int, ...]) -> None:
        self.spaces, self.rate_hz, self._hidden = spaces, rate_hz, hidden
        self.encoder, self._chunk = Encoder(spaces, normalise=True), spaces.action["action"]
        settings = config.Network(hidden=hidden, activation="silu")
        self._network = Network(settings, self.encoder.example(spaces), self._chunk.low.size, gain=0.1)
        self._predict = jax.jit(self.predict)

    def init(self, key: jax.Array) -> Weights:
        inputs, outputs = self.encoder.init(), normaliser.init(self._chunk.shape[1:])
        return {"params": self._network.init(key), "inputs": inputs, "outputs": outputs}

    def predict(self, weights: Weights, observations: dict[str, Any]) -> jax.Array:
        """[N, H, d]."""
        outputs = self._network(weights["params"], self.encoder(weights["inputs"], observations))
        return normaliser.restore(weights["outputs"], outputs.reshape(-1, *self._chunk.shape))

    def __call__(self, observation: dict[str, Any]) -> Array:
        rows = {}
        for key, leaf in self.spaces.observation.items():
            array = np.asarray(observation.get(str(leaf.path[0])))
            array = shrink(array, IMAGE_SIDE) if array.dtype == np.uint8 and array.ndim == 3 else array
            if array.size != leaf.low.size or array.dtype.kind not in "biuf":
                raise InputError(f"the base needs the observation {leaf.path[0]!r}, of shape {leaf.shape}")
            rows[key] = array.astype(leaf.dtype, copy=False).reshape(1, *leaf.shape)
        chunk: Array = np.asarray(self._predict(self.weights, rows))[0]
        return chunk

    def save(self, folder: Path) -> None:
        notes = {"format": FORMAT, "rate_hz": self.rate_hz, "hidden": self._hidden}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _NOTES_FILE).write_text(json.dumps(notes | json_format.MessageToDict(self.spaces.to_proto())) + "\n")
        (folder / WEIGHTS_FILE).write_bytes(safetensors.save(trees.flatten(self.weights)))

    @classmethod
    def load(cls, folder: Path) -> "ClonedPolicy":
        try:
            notes = json.loads((folder / _NOTES_FILE).read_bytes())
            if notes["format"] > FORMAT:
                raise InputError(f"the policy in {folder} was written by a newer Headrace")
            spaces = Spaces.from_proto(json_format.ParseDict(notes, space_pb2.Spaces(), ignore_unknown_fields=True))
            policy, arrays = (
                cls(spaces, notes["rate_hz"], tuple(notes["hidden"])),
                safetensors.load_file(folder / WEIGHTS_FILE),
            )
        except (OSError, ValueError, LookupError, TypeError, json_format.Error, SafetensorError) as error:
            raise InputError(f"the policy in {folder} is damaged: {one_line(error)}") from None
        policy.weights = jax.device_put(trees.refill(jax.eval_shape(policy.init, jax.random.key(0)), arrays))
        return policy
