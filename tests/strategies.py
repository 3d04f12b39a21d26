"""Random Gymnasium spaces."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

_SHAPES = hnp.array_shapes(min_dims=1, max_dims=2, max_side=3)
_LEAVES = st.one_of(
    st.builds(
        spaces.Box, st.just(-2.0), st.sampled_from([3.0, np.inf]), _SHAPES, st.sampled_from([np.float32, np.float64])
    ),
    st.builds(spaces.Box, st.just(1), st.just(9), _SHAPES | st.just(()), st.sampled_from([np.uint8, np.int64])),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, hnp.arrays(np.int64, _SHAPES, elements=st.integers(1, 4))),
    st.builds(spaces.MultiBinary, _SHAPES),
)
SPACES = st.recursive(
    _LEAVES,
    lambda inner: (
        st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=3))
        | st.builds(spaces.Dict, st.dictionaries(st.sampled_from("abc"), inner, min_size=1))
    ),
    max_leaves=4,
)
