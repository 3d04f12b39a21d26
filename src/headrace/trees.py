"""Trees of JAX arrays as flat dicts of NumPy arrays, which is how they travel and are stored."""

from typing import Any

import jax
import numpy as np

from headrace.codec import Arrays
from headrace.errors import InputError


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten(tree: Any) -> Arrays:
    """Copies the leaves to the host, and names each by its path."""
    return {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(jax.device_get(tree))}


def refill(like: Any, arrays: Arrays) -> Any:
    """Undoes `flatten` given a tree of the same structure and shapes."""
    wanted = {_name(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(like)}
    for name in sorted(wanted.keys() | arrays.keys()):
        needed, found = wanted.get(name, "absent"), arrays[name].shape if name in arrays else "absent"
        if needed != found:
            raise InputError(f"the saved weights do not fit this network: {name} is {found} there, and {needed} here")
    return jax.tree.map_with_path(lambda path, _: arrays[_name(path)], like)
