"""A robot's model file, checked, and given a position servo on each joint that actions drive."""

import warnings
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

from headrace.codec import Array
from headrace.envs import mujoco_tuning
from headrace.errors import InputError
from headrace.robots.settings import Settings, require_known

MAX_FILE_BYTES = 16 * 2**20
_SINGLE = int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)
_COUNTS = {"body": "nbody", "joint": "njnt", "geom": "ngeom", "site": "nsite", "sensor": "nsensor"}


class Servos(NamedTuple):
    """Each is [joints]. force = clip(stiffness (target - position) - damping velocity, +-effort)."""

    stiffness: Array
    damping: Array
    effort: Array  # infinite where there is no limit


class Scene:
    """Every backend simulates `spec`, and gives its arrays in the order of `model`, which is `spec` compiled.

    The model's actuators are the servos, in the order of `joints`.
    """

    def __init__(self, settings: Settings, floating: bool, furnish: Callable[[Any], None]) -> None:
        """If `floating`, a fixed robot is set free. `furnish` adds its surroundings to `spec`."""
        self.substeps, self._path = settings.substeps, settings.model
        self.spec = spec = _load(settings.model)
        if floating:
            _set_free(spec)
        self.model = own = self._compile()
        self.joints = list(settings.joints) or _driven(own)
        if not self.joints or len(set(self.joints)) < len(self.joints):
            raise InputError(f"joints: {self._path.name} needs named hinges or slides to drive, each listed once")
        self._all = self.joints + [name for name in _driven(own) if name not in self.joints]
        numbers, driven = [self.named("joint", name).id for name in self._all], len(self.joints)
        if others := [own.joint(number).name for number in numbers if own.jnt_type[number] not in _SINGLE]:
            raise InputError(f"joints: {others[0]!r} is neither a hinge nor a slide")
        servos, pose = self._servos(settings, numbers), _keyframe(own)
        self.servos = Servos(*(values[:driven] for values in servos))
        homes = pose[own.jnt_qposadr[numbers]] = self._by_joint("home", settings.home, pose[own.jnt_qposadr[numbers]])
        for name, number, position in zip(self._all, numbers, homes, strict=True):
            low, high = own.jnt_range[number]
            if own.jnt_limited[number] and not low - 1e-6 <= position <= high + 1e-6:
                raise InputError(f"home: {name} would be at {position:g}, outside its range of {low:g} to {high:g}")
        self.held = {
            name: (homes[at], servos.stiffness[at], servos.damping[at])
            for at, name in enumerate(self._all)
            if at >= driven
        }
        """The home, stiffness and damping of each joint that has a motor, but is not among `joints`."""

        self._fit_servos(self._by_joint("armature", settings.armature, own.dof_armature[own.jnt_dofadr[numbers]]))
        spec.option.timestep = settings.control_seconds / settings.substeps
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        furnish(spec)
        self.model = model = self._compile()

        numbers = [model.joint(name).id for name in self.joints]
        self.positions: Array = model.jnt_qposadr[numbers]
        """The joints' columns of qpos."""
        self.velocities: Array = model.jnt_dofadr[numbers]
        """And of qvel."""
        self.limits: Array = np.where(model.jnt_limited[numbers], model.jnt_range[numbers].T, [[-np.inf], [np.inf]])
        """[2, joints]: the lowest and highest positions."""
        self.base = int(model.body_rootid[model.jnt_bodyid[numbers[0]]])
        self.home: Array = np.concatenate([pose, model.qpos0[len(pose) :]])
        """A whole qpos."""
        welded = np.flatnonzero(model.body_weldid == model.body_weldid[self.base])
        self.trunk = int(welded[model.body_mass[welded].argmax()])
        """The heaviest body that is fixed to the base, which in a URDF is often an empty link."""
        if floating and not (model.jnt_type[0] == mujoco.mjtJoint.mjJNT_FREE and model.jnt_bodyid[0] == self.base):
            raise InputError(f"the robot's base must be the first body of {self._path.name} that can move")

    def named(self, kind: str, name: str) -> Any:
        """MuJoCo's view of a "body", "joint", "geom", "site" or "sensor"."""
        view = getattr(self.model, kind)
        names = [view(number).name for number in range(getattr(self.model, _COUNTS[kind]))]
        require_known(name, filter(None, names), f"{kind} in {self._path.name},")
        return view(name)

    def posed(self, qpos: Array) -> Any:
        """An MjData whose bodies and geoms are placed as `qpos` says."""
        data = mujoco.MjData(self.model)
        data.qpos[:] = qpos
        mujoco.mj_kinematics(self.model, data)
        return data

    def _compile(self) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.spec.compile()
        except ValueError as error:
            raise InputError(f"model: {self._path} does not compile: {error}") from None

    def _by_joint(self, setting: str, given: float | Mapping[str, float] | None, own: Array) -> Array:
        if not isinstance(given, Mapping):
            return own if given is None else np.full(len(own), given)
        values = own.copy()
        for pattern, value in given.items():
            if not any(matches := [fnmatchcase(name, pattern) for name in self._all]):
                require_known(pattern, self._all, f"joint in {setting},")
            values[matches] = value
        return values

    def _servos(self, settings: Settings, numbers: list[int]) -> Servos:
        own = np.array([_own_servo(self.model, number) for number in numbers]).T
        stiffness, damping, effort = (
            self._by_joint(name, getattr(settings, name), values)
            for name, values in zip(Servos._fields, own, strict=True)
        )
        if not stiffness.all():
            raise InputError(f"stiffness: {self._all[stiffness.argmin()]} has no position servo, so it needs one set")
        return Servos(stiffness, damping, np.where(effort > 0, effort, np.inf))

    def _fit_servos(self, armatures: Array) -> None:
        spec = self.spec
        actuator_sensors = [sensor for sensor in spec.sensors if sensor.objtype == mujoco.mjtObj.mjOBJ_ACTUATOR]
        for element in [*spec.keys, *actuator_sensors, *spec.actuators]:
            spec.delete(element)
        for name, armature in zip(self._all, armatures, strict=True):
            spec.joint(name).armature, spec.joint(name).actfrclimited = armature, mujoco.mjtLimited.mjLIMITED_FALSE
        for name, (home, stiffness, damping) in self.held.items():  # a servo whose target never moves is a spring
            joint = spec.joint(name)
            in_degrees = spec.compiler.degree and joint.type == mujoco.mjtJoint.mjJNT_HINGE
            joint.springref, joint.stiffness[0] = np.degrees(home) if in_degrees else home, stiffness
            joint.damping[0] += damping
        for name, stiffness, damping, effort in zip(self.joints, *self.servos, strict=True):
            servo = spec.add_actuator(name=name, target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
            servo.set_to_position(kp=stiffness, kv=damping)
            servo.gear, servo.dyntype = [1, 0, 0, 0, 0, 0], mujoco.mjtDyn.mjDYN_NONE  # whatever the file's defaults
            servo.ctrllimited, servo.ctrlrange, servo.inheritrange = False, [0, 0], 0
            servo.forcelimited = bool(np.isfinite(effort))
            servo.forcerange = [-effort, effort] if servo.forcelimited else [0, 0]


def _load(path: Path) -> Any:
    mujoco_tuning.stop_littering()
    if path.suffix not in (".xml", ".urdf"):
        raise InputError(f"model: MuJoCo reads only names that end in .xml or .urdf, in lower case, and not {path}")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"model: {path} is larger than {MAX_FILE_BYTES >> 20} MiB")
        spec = mujoco.MjSpec.from_file(str(path.absolute()))
    except OSError as error:
        raise InputError(f"model: cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"model: {path} is not valid MJCF or URDF: {error}") from None
    spec.compiler.fusestatic = False  # or a URDF's feet and base would lose their names
    return spec


def _set_free(spec: Any) -> None:
    base = next((body for body in spec.worldbody.bodies if body.find_all(mujoco.mjtObj.mjOBJ_JOINT)), None)
    if base is not None and not base.joints:
        base.add_freejoint()
        for key in spec.keys:
            key.qpos = [*base.pos, *base.quat, *key.qpos] if len(key.qpos) else []
            key.qvel = []


def _driven(model: Any) -> list[str]:
    actuated = model.actuator_trnid[model.actuator_trntype == int(mujoco.mjtTrn.mjTRN_JOINT), 0].tolist()
    numbers = dict.fromkeys(actuated) or np.flatnonzero(np.isin(model.jnt_type, _SINGLE))
    return [name for number in numbers if (name := model.joint(number).name)]


def _keyframe(model: Any) -> Array:
    names = [model.key(number).name for number in range(model.nkey)]
    return np.array(model.key_qpos[names.index("home") if "home" in names else 0] if names else model.qpos0)


def _own_servo(model: Any, joint: int) -> tuple[float, float, float]:
    """The stiffness, damping and effort that the file gives a joint, each 0 if it gives none."""
    stiffness = damping = 0.0
    efforts = [model.jnt_actfrcrange[joint, 1]] if model.jnt_actfrclimited[joint] else []
    on_joint = (model.actuator_trntype == int(mujoco.mjtTrn.mjTRN_JOINT)) & (model.actuator_trnid[:, 0] == joint)
    for number in np.flatnonzero(on_joint):
        gear, bias = abs(model.actuator_gear[number, 0]), model.actuator_biasprm[number]
        if model.actuator_biastype[number] == mujoco.mjtBias.mjBIAS_AFFINE:
            stiffness, damping = stiffness - gear**2 * bias[1], damping - gear**2 * bias[2]
        elif model.actuator_ctrllimited[number]:  # a motor
            efforts.append(gear * model.actuator_gainprm[number, 0] * model.actuator_ctrlrange[number, 1])
        if model.actuator_forcelimited[number]:
            efforts.append(gear * model.actuator_forcerange[number, 1])
    return stiffness, damping, min(efforts, default=0.0)
