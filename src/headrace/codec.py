"""Arrays to and from `Tensor` messages."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.v1.tensor_pb2 import DataType, Tensor, Tensors

if TYPE_CHECKING:
    from google.protobuf.internal.containers import MessageMap

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]

_DTYPES = {
    code: np.dtype(name.removeprefix("DATA_TYPE_").lower()).newbyteorder("<") for name, code in DataType.items() if code
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_MAX_AXES = 32


def write(tensor: Tensor, array: Array) -> Tensor:
    """Fills an empty message in place, which saves a copy of the data."""
    tensor.dtype = _CODES[array.dtype]
    tensor.shape.extend(array.shape)
    tensor.data = array.tobytes()
    return tensor


def read(tensor: Tensor, name: str = "a tensor") -> Array:
    """A read-only array. `name` goes in the error if the message is malformed."""
    dtype, shape, data = _DTYPES.get(tensor.dtype), tensor.shape[:], tensor.data
    if dtype is None:
        raise InputError(f"{name} is missing, or has no known dtype")
    if len(shape) > _MAX_AXES or math.prod(filter(None, shape)) >= 2**40:
        raise InputError(f"{name} has an impossible shape")
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise InputError(f"{name} has {len(data)} bytes, but {dtype} of shape {shape} takes {size}")
    return np.ndarray(shape, dtype, data)


def write_all(tensors: "MessageMap[str, Tensor]", arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        write(tensors[name], array)


def dumps(arrays: Mapping[str, Array]) -> bytes:
    message = Tensors()
    write_all(message.tensors, arrays)
    return message.SerializeToString()


def loads(data: bytes) -> Arrays:
    return {name: read(tensor, name) for name, tensor in Tensors.FromString(data).tensors.items()}
