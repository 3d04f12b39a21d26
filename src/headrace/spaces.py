"""Gymnasium spaces as flat dicts of arrays, which is how every service sees them.

A key is the path to a leaf: `obs`, `obs/camera`, `action/0`.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from headrace import codec
from headrace.codec import Array, Arrays
from headrace.errors import InputError
from headrace.v1 import space_pb2 as pb
from headrace.v1.tensor_pb2 import Tensor

MAX_DEPTH = 16
MAX_LEAVES = 256
MAX_VALUES = 2**24  # in one space, a discrete value counting once for each of its choices


class Privileged(gym.Box):
    """A part of an observation that critics see and the policy does not, since a real robot could not sense it."""


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of a space, with inclusive bounds. Discrete leaves are int32, and boxes never are."""

    path: tuple[str | int, ...]
    dtype: np.dtype[Any]
    low: Array
    high: Array
    whole: bool  # whether the environment's own type holds only whole numbers
    privileged: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def discrete(self) -> bool:
        return bool(self.dtype == np.int32)

    @property
    def choices(self) -> Array:
        """For a discrete leaf, how many values each element can take, flattened."""
        return np.ravel(self.high.astype(np.int64) - self.low + 1)

    def pick(self, value: Any) -> Any:
        """This leaf's part of a nested value."""
        for key in self.path:
            value = value[key]
        return value

    def __str__(self) -> str:
        kind = "discrete" if self.discrete else f"a {'privileged ' * self.privileged}{self.dtype} box"
        return f"{kind} of shape {self.shape} within [{self.low.min():g}, {self.high.max():g}]"


class Spaces:
    """What one slot observes and does."""

    def __init__(self, observation: gym.Space[Any], action: gym.Space[Any]) -> None:
        self.observation_space, self.action_space = observation, action
        self.observation, self.action = _leaves(observation, "obs"), _leaves(action, "action")
        self.sensed = {key: leaf for key, leaf in self.observation.items() if not leaf.privileged}
        """The parts of the observation that the policy sees."""
        if not self.sensed:
            raise InputError("the whole observation is privileged, which leaves the policy nothing")
        self.nest_action = _nester(action, "action")
        """(flat actions, row) -> that row's action, as the environment takes it."""

    @property
    def observation_bytes(self) -> int:
        return sum(leaf.low.size * leaf.dtype.itemsize for leaf in self.observation.values())

    def empty_observation(self, *leading: int) -> Arrays:
        return {key: np.empty((*leading, *leaf.shape), leaf.dtype) for key, leaf in self.observation.items()}

    def require_same(self, theirs: "Spaces") -> None:
        """Raises an error that names the first difference, unless `theirs` fit these, the run's."""
        ours, given = self.observation | self.action, theirs.observation | theirs.action
        if ours.keys() != given.keys():
            raise InputError(f"wrong spaces: the run has {sorted(ours)}, but this has {sorted(given)}")
        for key, leaf in ours.items():
            other = given[key]
            if (leaf.dtype, leaf.shape, leaf.privileged) != (other.dtype, other.shape, other.privileged):
                raise InputError(f"wrong spaces: the run's {key} is {leaf}, but this one is {other}")
            if not (np.allclose(leaf.low, other.low) and np.allclose(leaf.high, other.high)):
                raise InputError(f"wrong spaces: {key} has other bounds: the run's is {leaf}, this is {other}")

    def to_proto(self) -> pb.Spaces:
        return pb.Spaces(observation=_to_proto(self.observation_space), action=_to_proto(self.action_space))

    @classmethod
    def from_proto(cls, message: pb.Spaces) -> "Spaces":
        try:
            return cls(_Reader().space(message.observation), _Reader().space(message.action))
        except (ValueError, TypeError, AssertionError) as error:  # how Gymnasium refuses bad bounds
            raise InputError(f"malformed space: {error}") from None


def read_arrays(leaves: Mapping[str, Leaf], tensors: Mapping[str, Tensor], rows: int) -> Arrays:
    """The tensors as sent, once their names and shapes are known to fit `rows` values of a space."""
    if len(tensors) != len(leaves) or any(key not in tensors for key in leaves):
        raise InputError(f"expected the tensors {sorted(leaves)}, but got {sorted(tensors)[:MAX_LEAVES]}")
    return {key: read_array(tensors[key], key, (rows, *leaf.shape)) for key, leaf in leaves.items()}


def read_array(tensor: Tensor, name: str, shape: tuple[int, ...]) -> Array:
    array = codec.read(tensor, name)
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, but {shape} was expected")
    return array


def conform(leaves: Mapping[str, Leaf], arrays: Arrays) -> Arrays:
    """The arrays in the leaves' own types. Refuses values that would spoil training.

    A float box may stray beyond its bounds, as many real environments do.
    """
    conformed = {}
    for key, leaf in leaves.items():
        array = arrays[key]
        if leaf.dtype == np.float32:
            conformed[key] = finite(array, key)
            continue
        low, high = (leaf.low, leaf.high) if leaf.discrete else (0, 255)
        exact = not leaf.discrete and array.dtype == leaf.dtype
        if not exact and not ((array >= low) & (array <= high) & (array % 1 == 0)).all():
            raise InputError(f"{key} has a value outside its space, which is {leaf}")
        conformed[key] = array.astype(leaf.dtype, copy=False)
    return conformed


def finite(array: Array, name: str) -> Array:
    """The array as float32, unless that has a NaN or an infinity."""
    if array.dtype != np.float32:
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
    if not np.isfinite(array).all():
        raise InputError(f"{name} is not finite")
    return array


def _children(space: gym.Space[Any]) -> list[tuple[Any, gym.Space[Any]]] | None:
    if isinstance(space, gym.Dict):
        if not all(isinstance(key, str) for key in space.spaces):
            raise InputError("the keys of a Dict space must be strings")
        return sorted(space.spaces.items(), key=lambda child: child[0])
    return list(enumerate(space.spaces)) if isinstance(space, gym.Tuple) else None


def _walk(space: gym.Space[Any], path: tuple[str | int, ...] = ()) -> Iterator[Leaf]:
    if len(path) > MAX_DEPTH:
        raise InputError(f"a space may nest at most {MAX_DEPTH} deep")
    if (children := _children(space)) is not None:
        for key, child in children:
            yield from _walk(child, (*path, key))
        return
    dtype: np.dtype[Any] = np.dtype(np.int32)
    low: Any
    high: Any
    match space:
        case gym.Box():
            dtype = np.dtype(np.uint8 if space.dtype == np.uint8 else np.float32)
            low, high = space.low, space.high
        case gym.Discrete():
            low, high = int(space.start), int(space.start) + int(space.n) - 1
        case gym.MultiDiscrete():
            low, high = space.start, space.start.astype(np.int64) + space.nvec - 1
        case gym.MultiBinary():
            low, high = np.zeros(space.shape), np.ones(space.shape)
        case _:
            raise InputError(
                f"{type(space).__name__} spaces are not supported: "
                "use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
            )
    if dtype == np.int32 and (np.any(low < -(2**30)) or np.any(high > 2**30)):
        raise InputError("discrete values must lie within +-2^30")
    with np.errstate(over="ignore"):
        low, high = np.array(low).astype(dtype), np.array(high).astype(dtype)
    yield Leaf(path, dtype, low, high, np.dtype(space.dtype).kind != "f", isinstance(space, Privileged))


def _leaves(space: gym.Space[Any], root: str) -> dict[str, Leaf]:
    found = list(_walk(space))
    leaves = {"/".join(map(str, (root, *leaf.path))): leaf for leaf in found}
    if len(leaves) != len(found):
        raise InputError(f"two parts of the {root} space have the same path: rename the key that has a '/'")
    if not 0 < len(found) <= MAX_LEAVES or not all(leaf.low.size for leaf in found):
        raise InputError(f"the {root} space must have from 1 to {MAX_LEAVES} arrays, none of them empty")
    if sum(leaf.choices.sum() if leaf.discrete else leaf.low.size for leaf in found) > MAX_VALUES:
        raise InputError(f"the {root} space has more than {MAX_VALUES:,} values or choices")
    return leaves


def _nester(space: gym.Space[Any], key: str) -> Callable[[Arrays, int], Any]:
    if (children := _children(space)) is not None:
        parts = {name: _nester(child, f"{key}/{name}") for name, child in children}
        if isinstance(space, gym.Tuple):
            return lambda arrays, row: tuple(part(arrays, row) for part in parts.values())
        return lambda arrays, row: {name: part(arrays, row) for name, part in parts.items()}
    if isinstance(space, gym.Discrete):
        return lambda arrays, row: int(arrays[key][row])
    return lambda arrays, row: np.array(arrays[key][row], space.dtype)


def _bound(array: Array) -> Tensor:
    """A scalar if all elements agree, so that an image's bounds stay small."""
    return codec.write(Tensor(), np.array(array.flat[0]) if (array == array.flat[0]).all() else array)


def _to_proto(space: gym.Space[Any]) -> pb.Space:
    match space:
        case gym.Box():
            low, high, privileged = _bound(space.low), _bound(space.high), isinstance(space, Privileged)
            return pb.Space(box=pb.Box(shape=space.shape, low=low, high=high, privileged=privileged))
        case gym.Discrete():
            return pb.Space(discrete=pb.Discrete(n=int(space.n), start=int(space.start)))
        case gym.MultiDiscrete():
            n, start = codec.write(Tensor(), space.nvec), codec.write(Tensor(), space.start)
            return pb.Space(multi_discrete=pb.MultiDiscrete(n=n, start=start))
        case gym.MultiBinary():
            return pb.Space(multi_binary=pb.MultiBinary(shape=space.shape))
        case gym.Dict():
            return pb.Space(dict=pb.Dict(spaces={key: _to_proto(child) for key, child in space.items()}))
    assert isinstance(space, gym.Tuple)
    return pb.Space(tuple=pb.Tuple(spaces=map(_to_proto, space.spaces)))


class _Reader:
    """Reads one space, and refuses an oversized one before anything is allocated for it."""

    def __init__(self) -> None:
        self._values = self._nodes = 0

    def _shape(self, sizes: Any) -> tuple[int, ...]:
        if len(sizes) > MAX_DEPTH or 0 in sizes:
            raise InputError(f"an array of a space must have at most {MAX_DEPTH} axes, none of them empty")
        self._values += math.prod(sizes)
        if self._values > MAX_VALUES:
            raise InputError(f"a space may have at most {MAX_VALUES:,} values")
        return tuple(sizes)

    def space(self, message: pb.Space) -> gym.Space[Any]:
        self._nodes += 1
        if self._nodes > MAX_LEAVES * MAX_DEPTH:
            raise InputError(f"a space may have at most {MAX_LEAVES} arrays")
        match message.WhichOneof("kind"):
            case "box":
                shape = self._shape(message.box.shape)
                low, high = codec.read(message.box.low, "a box's low"), codec.read(message.box.high, "a box's high")
                bounds = (np.broadcast_to(bound, shape).astype(low.dtype) for bound in (low, high))
                kind = Privileged if message.box.privileged else gym.Box
                return kind(next(bounds), next(bounds), shape, low.dtype.type)
            case "discrete":
                return gym.Discrete(message.discrete.n, start=message.discrete.start)
            case "multi_discrete":
                given = message.multi_discrete
                self._shape(given.n.shape)
                start = codec.read(given.start, "start") if given.HasField("start") else None
                return gym.MultiDiscrete(codec.read(given.n, "n"), start=start)
            case "multi_binary":
                return gym.MultiBinary(self._shape(message.multi_binary.shape))
            case "dict":
                return gym.Dict({key: self.space(child) for key, child in message.dict.spaces.items()})
            case "tuple":
                return gym.Tuple([self.space(child) for child in message.tuple.spaces])
        raise InputError("a space is missing, or is of no known kind")
