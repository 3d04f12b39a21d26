import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from headrace import InputError, codec
from headrace.v1 import tensor_pb2 as pb

DTYPES = st.sampled_from(["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"])
ARRAYS = hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0))


@given(st.dictionaries(st.text(), ARRAYS | ARRAYS.map(np.transpose), max_size=4))
def test_arrays_come_back_bit_for_bit(arrays):
    back = codec.loads(codec.dumps(arrays))
    assert back.keys() == arrays.keys()
    for name, array in arrays.items():
        assert (back[name].dtype, back[name].shape, back[name].tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_bytes_are_row_major_and_little_endian():
    tensor = codec.write(pb.Tensor(), np.array([[1, 3], [2, 4]], np.float32).T)
    assert tensor == pb.Tensor(dtype=pb.DATA_TYPE_FLOAT32, shape=[2, 2], data=struct.pack("<4f", 1, 2, 3, 4))


@given(st.integers(0, 14), st.lists(st.sampled_from([0, 1, 2, 2**32 - 1]), max_size=70), st.binary(max_size=8))
def test_any_message_is_read_or_refused(dtype, shape, data):
    try:
        array = codec.read(pb.Tensor(dtype=dtype, shape=shape, data=data))
    except InputError:
        return
    assert list(array.shape) == shape
    assert array.tobytes() == data


def test_a_short_tensor_is_refused_by_name():
    with pytest.raises(InputError, match="reward has 3 bytes"):
        codec.read(pb.Tensor(dtype=pb.DATA_TYPE_FLOAT32, shape=[1], data=b"abc"), "reward")
