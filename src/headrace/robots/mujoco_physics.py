"""The physics of `mujoco.batch`."""

from collections.abc import Mapping
from contextlib import suppress

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from headrace.codec import Array
from headrace.envs import mujoco_tuning
from headrace.robots.scene import Scene


class MujocoPhysics:
    """Implements `Physics`."""

    parameters = frozenset({"mass", "centre", "friction", "armature", "stiffness", "damping"})

    def __init__(self, scene: Scene, count: int, threads: int) -> None:
        self._scene = scene
        # Not a persistent one, whose data for every simulation does not fit in a cache: that costs a quarter more.
        self._batch = batch = Batch(scene.model, count, threads)
        self._stage = int(mujoco.mjtStage.mjSTAGE_VEL if scene.model.nsensor else mujoco.mjtStage.mjSTAGE_POS)
        self.qpos, self.qvel, self._controls = batch.bind("qpos"), batch.bind("qvel"), batch.bind("ctrl")
        self.body_positions, self.body_orientations = batch.bind("xpos"), batch.bind("xquat")
        self._sensors = batch.bind("sensordata") if scene.model.nsensor else np.zeros((count, 0))

    def step(self, targets: Array) -> Array:
        batch = self._batch
        self._controls[:] = targets
        mujoco_tuning.stop_profiler()
        with suppress(SimulationError):  # its status says which
            batch.step(nstep=self._scene.substeps, stage=self._stage)
        broken: Array = mujoco_tuning.diverged(batch) | (batch.status != 0)
        return broken

    def set_state(self, slots: Array, qpos: Array, qvel: Array) -> None:
        self._batch.reset(slots, stage=mujoco.mjtStage.mjSTAGE_NONE.value)
        self.qpos[slots], self.qvel[slots], self._controls[slots] = qpos, qvel, qpos[:, self._scene.positions]
        self._batch.forward(slots)

    def set_parameters(self, slots: Array, values: Mapping[str, Array]) -> None:
        field, model = self._batch.expand, self._scene.model
        if "mass" in values:
            field("body_mass")[slots] = values["mass"]
            factors = values["mass"] / np.where(model.body_mass > 0, model.body_mass, 1)
            field("body_inertia")[slots] = model.body_inertia * factors[..., None]
        if "centre" in values:
            field("body_ipos")[slots] = values["centre"]
        if "friction" in values:
            field("geom_friction")[slots, :, 0] = values["friction"]
        if "armature" in values:
            field("dof_armature")[slots] = values["armature"]
        if "stiffness" in values:
            field("actuator_gainprm")[slots, :, 0] = values["stiffness"]
            field("actuator_biasprm")[slots, :, 1] = -values["stiffness"]
        if "damping" in values:
            field("actuator_biasprm")[slots, :, 2] = -values["damping"]
        if values.keys() & {"mass", "centre", "armature"}:
            self._batch.set_const(slots)

    def sensor(self, name: str) -> Array:
        sensor = self._scene.named("sensor", name)
        return self._sensors[:, sensor.adr[0] : sensor.adr[0] + sensor.dim[0]]
