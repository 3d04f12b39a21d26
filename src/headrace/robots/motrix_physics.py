"""The physics of MotrixSim."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import mujoco
import numpy as np

from headrace.codec import Array
from headrace.errors import InputError
from headrace.robots import motrix_mjcf, rotations
from headrace.robots.scene import Scene


@contextmanager
def _muted() -> Iterator[None]:
    """Drops what native code writes to stderr."""
    saved, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(nowhere)


with _muted():  # it announces its profiler
    import motrixsim

_WXYZ = [3, 0, 1, 2]
_HUGE = 1e4  # in SI units. A simulation is stopped here, since MotrixSim panics once float32 gives out.


class _Panic(Exception):
    pass


@contextmanager
def _catching_panics() -> Iterator[None]:
    """Rust's panics are not Exceptions, and their class cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        raise _Panic(error) from None


class MotrixPhysics:
    """Implements `Physics`. A broken simulation reads as NaN until `set_state`, and stands in at home meanwhile."""

    def __init__(self, scene: Scene, count: int, threads: int) -> None:
        self._scene, own = scene, scene.model
        _start_pool(threads if count > 1 else 0)
        text = motrix_mjcf.write(own)
        try:
            with _catching_panics():
                model: Any = motrixsim.load_mjcf_str(text)
                model.step(motrixsim.SceneData(model, batch=[1]))  # some panics wait for a step
        except Exception as error:
            raise InputError(f"model: the motrix backend cannot load it: {error}") from None
        self._model, self._data = model, motrixsim.SceneData(model, batch=[count])
        self._all = np.arange(count)
        self._positions, self._velocities, self._quaternions = _columns(own, model)
        links, query = [f"body{body}" for body in range(1, own.nbody)], motrixsim.query
        fields = {"qpos": query.DofPosition(), "qvel": query.DofVelocity()}
        fields |= {"places": query.LinkPosition(links), "turns": query.LinkRotation(links)}
        self._query = model.compile_query(fields).allocate(self._data)

        self._bodies = np.flatnonzero((own.body_mass > 0) & (own.body_dofnum[own.body_weldid] > 0))
        self._geoms = motrix_mjcf.solid_geoms(own)
        single = np.bincount(own.dof_jntid)[own.dof_jntid] == 1
        self._dofs = np.flatnonzero(single)
        self.parameters = frozenset({"mass", "centre", "friction", "armature", "stiffness", "damping"})
        if own.dof_armature[~single].any():  # MotrixSim varies one armature for a ball joint, and none for a free one
            self.parameters -= {"armature"}
        if own.body_gravcomp.any():  # it would go on compensating for the model's own masses
            self.parameters -= {"mass", "centre"}

        self.qpos, self.qvel = np.zeros((count, own.nq)), np.zeros((count, own.nv))
        self.body_positions = np.zeros((count, own.nbody, 3))
        self.body_orientations = np.tile([1.0, 0, 0, 0], (count, own.nbody, 1))
        self._broken, self._stepped = np.zeros(count, bool), np.zeros(count, bool)
        self.set_state(self._all, np.tile(own.qpos0, (count, 1)), self.qvel)

    def step(self, targets: Array) -> Array:
        self._broken |= _wild(targets)
        self._data.actuator_ctrls = _singles(np.where(self._broken[:, None], 0, targets))
        for _ in range(self._scene.substeps):
            self._substep()
        self._model.forward_kinematic(self._data)  # a step leaves bodies and sensors where they were before it
        self._stepped[:] = True
        self._read(slice(None))
        return self._broken.copy()

    def set_state(self, slots: Array, qpos: Array, qvel: Array) -> None:
        if not len(slots):
            return
        broken = _wild(qpos) | _wild(qvel)
        qpos, qvel = np.where(broken[:, None], self._scene.home, qpos), np.where(broken[:, None], 0, qvel)
        # MotrixSim refuses what MuJoCo would normalise, which it does to zeros too.
        turns = qpos[:, self._quaternions] + [1e-30, 0, 0, 0]
        qpos[:, self._quaternions] = turns / np.linalg.norm(turns, axis=-1, keepdims=True)
        positions, velocities = np.empty(qpos.shape, np.float32), np.empty(qvel.shape, np.float32)
        positions[:, self._positions], velocities[:, self._velocities] = qpos, qvel
        self._some(slots).reset(self._model, positions, velocities, forward_kinematic=True, reset_overrides=False)
        self._broken[slots], self._stepped[slots] = broken, False
        self._read(slots)

    def set_parameters(self, slots: Array, values: Mapping[str, Array]) -> None:
        if not len(slots):
            return
        model, own, data = self._model, self._scene.model, self._some(slots)
        for body in self._bodies if values.keys() & {"mass", "centre"} else ():
            link = model.get_link(f"body{body}")
            if "mass" in values:
                mass = values["mass"][:, body]
                link.set_mass_override(data, _singles(mass))
                moments = _singles(np.outer(mass / own.body_mass[body], own.body_inertia[body]))
                link.set_principal_inertia_override(data, moments, _singles(own.body_iquat[body, [1, 2, 3, 0]]))
            if "centre" in values:
                link.set_center_of_mass_override(data, _singles(values["centre"][:, body]))
        if "friction" in values:
            frictions = np.tile(_singles(own.geom_friction[self._geoms, None]), (len(slots), 1))
            frictions[..., 0] = values["friction"][:, self._geoms].T
            for geom, friction in zip(self._geoms, frictions, strict=True):
                model.get_geom(f"geom{geom}").set_friction_override(data, friction)
        for dof in self._dofs if "armature" in values else ():
            joint = model.get_joint(f"joint{own.dof_jntid[dof]}")
            joint.set_armature_override(data, _singles(values["armature"][:, dof]))
        for number, servo in enumerate(model.actuators):
            if "stiffness" in values:
                servo.set_kp_override(data, _singles(values["stiffness"][:, number]))
            if "damping" in values:
                servo.set_damping_override(data, _singles(values["damping"][:, number]))

    def sensor(self, name: str) -> Array:
        """Accelerometers and touch sensors read 0 from `set_state` until the next step."""
        own, sensor = self._scene.model, self._scene.named("sensor", name)
        kind = motrix_mjcf.kind(mujoco.mjtSensor, sensor.type[0])
        if not motrix_mjcf.has_sensor(own, sensor.id):
            hint = ' of these frames: try a site or an "xbody", with no reference' * kind.startswith("frame")
            raise InputError(f"the motrix backend cannot read {name!r}, a {kind} sensor{hint}")
        values: Array = self._model.get_sensor_value(f"sensor{sensor.id}", self._data).astype(np.float64)
        if kind == "framequat":
            values = values[:, _WXYZ]
        elif kind in motrix_mjcf.AXIS_SENSORS:
            values = rotations.rotate(values[:, _WXYZ], np.eye(3)[motrix_mjcf.AXIS_SENSORS.index(kind)])
        elif kind in ("accelerometer", "touch"):
            values[~self._stepped] = 0  # or they would be the last episode's
        cutoff = own.sensor_cutoff[sensor.id]
        return values.clip(-cutoff, cutoff) if cutoff else values

    def _some(self, slots: Array) -> Any:
        chosen = np.zeros(len(self._all), bool)
        chosen[slots] = True
        return self._data[chosen]

    def _substep(self) -> None:
        """One at a time, so that a simulation that explodes is stopped before it causes a panic, which prints."""
        data = self._data
        self._advance(self._all, data, data.dof_pos, data.dof_vel, data.actuator_ctrls)
        if not np.abs(velocities := data.dof_vel).max() < _HUGE:
            self._give_up(np.flatnonzero(_wild(velocities)))

    def _advance(self, slots: Array, data: Any, positions: Array, velocities: Array, controls: Array) -> None:
        """One panic leaves the whole batch half stepped, so it is stepped again by halves, down to the culprits."""
        with suppress(_Panic), _catching_panics():
            self._model.step(data)
            return
        if len(slots) == 1:
            self._give_up(slots)
            return
        for half in np.array_split(slots, 2):
            data = self._some(half)
            data.reset(self._model, positions[half], velocities[half], reset_overrides=False)
            data.actuator_ctrls = controls[half]
            self._advance(half, data, positions, velocities, controls)

    def _give_up(self, slots: Array) -> None:
        self.set_state(slots, np.full_like(self.qpos[slots], np.nan), self.qvel[slots])

    def _read(self, slots: Array | slice) -> None:
        found = self._query.execute(self._data, None if isinstance(slots, slice) else slots.astype(np.int64))
        self.qpos[slots] = found["qpos"][slots][:, self._positions]
        self.qvel[slots] = found["qvel"][slots][:, self._velocities]
        self.body_positions[slots, 1:] = found["places"][slots]
        self.body_orientations[slots, 1:] = found["turns"][slots][..., _WXYZ]
        self.qpos[self._broken] = self.qvel[self._broken] = np.nan


def _start_pool(threads: int) -> None:
    """A process gets one pool, for good. 0 means a thread for each core that it may use.

    A batch of one runs on its caller's thread, and may come before a large batch, so it must not leave a pool of one.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(RuntimeError):  # it is there already
        motrixsim.init_thread_pool(threads or cores)  # without a number, it would pin its threads to cores


def _columns(own: Any, model: Any) -> tuple[Array, Array, Array]:
    """MotrixSim's column for each of MuJoCo's in qpos, and in qvel; and [n, 4] the columns of qpos's quaternions."""
    positions: list[int] = []
    velocities: list[int] = []
    quaternions = []
    for number in range(own.njnt):
        kind = motrix_mjcf.kind(mujoco.mjtJoint, own.jnt_type[number])
        if kind == "free":
            base = model.get_body(f"body{own.jnt_bodyid[number]}").floatingbase
            position, velocity, order = base.dof_pos_start, base.dof_vel_start, [0, 1, 2, 6, 3, 4, 5]
        else:
            joint = model.get_joint(f"joint{number}")
            position, velocity, order = joint.dof_pos_index, joint.dof_vel_index, _WXYZ if kind == "ball" else [0]
        positions += [position + column for column in order]
        velocities += range(velocity, velocity + max(len(order) - 1, 1))
        if len(order) > 1:
            quaternions.append(range(len(positions) - 4, len(positions)))
    return np.array(positions), np.array(velocities), np.array(quaternions, np.intp).reshape(-1, 4)


def _wild(rows: Array) -> Array:
    """[n]: which hold a NaN or a huge number."""
    return np.asarray(~(np.abs(rows) < _HUGE).all(1))


def _singles(values: Array) -> Array:
    return np.ascontiguousarray(values, np.float32)
