"""What a task needs of a physics backend."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from headrace.codec import Array
from headrace.errors import needs_extra

if TYPE_CHECKING:
    from headrace.robots.scene import Scene


class Physics(Protocol):
    """N simulations of a scene. Arrays are float64, in the order and conventions of the scene's MuJoCo model.

    So quaternions are wxyz, and a free joint's linear velocity is in the world's frame and its angular velocity in the
    body's. All four arrays describe the same moment, are up to date after every call, and are not to be written to.
    """

    qpos: Array  # [N, nq]
    qvel: Array  # [N, nv]
    body_positions: Array  # [N, bodies, 3], of which the first is the world
    body_orientations: Array  # [N, bodies, 4]
    parameters: frozenset[str]
    """Those that `set_parameters` takes."""

    def step(self, targets: Array) -> Array:
        """Runs one control step with the servos' targets [N, joints]. Returns which simulations it saw break.

        One that breaks must not disturb the others, and `set_state` must mend it.
        """

    def set_state(self, slots: Array, qpos: Array, qvel: Array) -> None:
        """Starts those simulations, which are in increasing order, afresh from these rows."""

    def set_parameters(self, slots: Array, values: Mapping[str, Array]) -> None:
        """Replaces values of the model, with a row for each slot. A call of `set_state` always follows.

        mass [n, bodies], with inertias scaled to match     centre [n, bodies, 3], of mass
        friction [n, geoms], sliding                        armature [n, nv]
        stiffness, damping [n, joints], of the servos
        """

    def sensor(self, name: str) -> Array:
        """[N, size], of a sensor that the model file declares."""


def simulate(scene: "Scene", backend: str, count: int, threads: int) -> Physics:
    if backend == "motrix":
        with needs_extra("motrix"):
            from headrace.robots.motrix_physics import MotrixPhysics
        return MotrixPhysics(scene, count, threads)
    from headrace.robots.mujoco_physics import MujocoPhysics

    return MujocoPhysics(scene, count, threads)
