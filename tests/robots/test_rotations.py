import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from headrace.robots import rotations


@given(st.integers(0, 2**32 - 1))
def test_they_agree_with_scipy(seed):
    random = np.random.default_rng(seed)
    one, other = (Rotation.from_quat(random.normal(size=(5, 4))) for _ in range(2))
    a, b, vectors = one.as_quat(scalar_first=True), other.as_quat(scalar_first=True), random.normal(size=(5, 3))
    np.testing.assert_allclose(rotations.rotate(a, vectors), one.apply(vectors), atol=1e-12)
    np.testing.assert_allclose(rotations.unrotate(a, vectors), one.inv().apply(vectors), atol=1e-12)
    np.testing.assert_allclose(rotations.multiply(a, b), (one * other).as_quat(scalar_first=True), atol=1e-12)
    np.testing.assert_allclose(rotations.between(a, b), (other * one.inv()).as_rotvec(), atol=1e-9)
    np.testing.assert_allclose(rotations.heading(a), one.as_euler("ZYX")[:, 0], atol=1e-9)
    np.testing.assert_allclose(rotations.heading(rotations.about_z(vectors[:, 0] / 9)), vectors[:, 0] / 9)
