"""A compiled MuJoCo model, written out as the plain MJCF that MotrixSim reads correctly.

Writing from the compiled model leaves it no defaults, inertias or asset files to work out in its own way, and nothing
to warn about. Everything is named for its kind and its number in that model, as `body3` is.
"""

from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import mujoco
import numpy as np

from headrace.codec import Array
from headrace.errors import InputError

_FLAGS = ("equality", "frictionloss", "limit", "contact", "gravity")
_MISSING_FLAGS = ("constraint", "actuation", "filterparent", "spring", "damper")
_MISSING_FIELDS = {  # not every version of MuJoCo has these
    "dof_dampingpoly": "polynomial damping",
    "jnt_stiffnesspoly": "polynomial stiffness",
    "jnt_springyield": "springs that yield",
    "geom_adhesion": "adhesion",
    "pair_adhesion": "adhesion of pairs",
    "geom_surfacevel": "moving surfaces",
}
_CONTACT_FIELDS = ("friction", "solref", "solimp", "margin")  # not gap, which MotrixSim would take off the margin
_GEOM_FIELDS = ("pos", "quat", "contype", "conaffinity", "condim", "priority", *_CONTACT_FIELDS)
_SITE_SENSORS = ("gyro", "velocimeter", "accelerometer", "touch")
AXIS_SENSORS = ("framexaxis", "frameyaxis", "framezaxis")
_FRAME_SENSORS = ("framepos", "framequat", "framelinvel", "frameangvel", *AXIS_SENSORS)


def write(model: Any) -> str:
    """Refuses a model whose physics would differ. Sensors that would are left out: see `has_sensor`."""
    _refuse_missing(model)
    root = Element("mujoco")
    _add(root, "compiler", angle="radian")
    option = _add(root, "option", timestep=model.opt.timestep, gravity=model.opt.gravity)
    _add(option, "flag", **{flag: "disable" for flag in _FLAGS if _disabled(model, flag)})
    bodies = [_add(root, "worldbody")]
    for number in range(1, model.nbody):
        body = model.body(number)
        place = {"pos": body.pos, "quat": body.quat, "gravcomp": model.body_gravcomp[number]}
        bodies.append(_add(bodies[body.parentid[0]], "body", name=f"body{number}", **place))
        _add(bodies[-1], "inertial", pos=body.ipos, quat=body.iquat, mass=body.mass, diaginertia=body.inertia)
    for number in range(model.njnt):
        _add_joint(bodies[model.jnt_bodyid[number]], model, number)
    assets = _add(root, "asset")
    for number in solid_geoms(model):
        _add_geom(bodies[model.geom_bodyid[number]], assets, model, number)
    _add_contacts(_add(root, "contact"), model)
    _add_equalities(_add(root, "equality"), model)
    servos = _add(root, "actuator")
    for servo in map(model.actuator, range(model.nu)):
        limit = {"forcerange": servo.forcerange} if servo.forcelimited[0] else {}
        gains = {"kp": servo.gainprm[0], "kv": -servo.biasprm[2]}
        _add(servos, "position", name=f"servo{servo.id}", joint=f"joint{servo.trnid[0]}", **gains, **limit)
    sensors = _add(root, "sensor")
    for number in range(model.nsensor):
        if has_sensor(model, number):
            _add_sensor(sensors, bodies, model, number)
    return tostring(root, encoding="unicode")


def solid_geoms(model: Any) -> Array:
    """Those that can collide. The others are only for show, since every body has its own inertia."""
    masked = np.flatnonzero(model.geom_contype | model.geom_conaffinity)
    return np.union1d(masked, [model.pair_geom1, model.pair_geom2])


def kind(enumeration: Any, value: int) -> str:
    """The word that MJCF has for one of MuJoCo's constants."""
    return str(enumeration(int(value)).name).partition("_")[2].lower()


def has_sensor(model: Any, number: int) -> bool:
    name = kind(mujoco.mjtSensor, model.sensor_type[number])
    if name not in _FRAME_SENSORS:
        return name in (*_SITE_SENSORS, "jointpos", "jointvel")
    frames = [kind(mujoco.mjtObj, types[number]) for types in (model.sensor_objtype, model.sensor_reftype)]
    # MotrixSim's centres of mass do not follow randomisation, and its relative velocity omits the reference's turning.
    centre = name in ("framepos", "framelinvel") and "body" in frames
    return not (centre or "camera" in frames or (name == "framelinvel" and frames[1] != "unknown"))


def _add(parent: Element, tag: str, **values: Any) -> Element:
    return SubElement(parent, tag, {key: " ".join(map(str, np.ravel(value).tolist())) for key, value in values.items()})


def _disabled(model: Any, flag: str) -> bool:
    return bool(model.opt.disableflags & int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag.upper()}")))


def _missing(what: str, view: Any = None) -> InputError:
    example = f", such as {view.name or view.id!r}" if view else ""
    return InputError(f"model: the motrix backend cannot simulate {what}{example}")


def _refuse_missing(model: Any) -> None:
    options = {"fluids": model.opt.density or model.opt.viscosity, "flexes": model.nflex, "plugins": model.nplugin}
    options |= {what: np.any(getattr(model, field, 0)) for field, what in _MISSING_FIELDS.items()}
    for what, used in (options | {f"with {flag} disabled": _disabled(model, flag) for flag in _MISSING_FLAGS}).items():
        if used:
            raise _missing(what)
    forces = [
        getattr(model, f"tendon_{name}") for name in ("limited", "stiffness", "damping", "frictionloss", "armature")
    ]
    if (tendons := np.flatnonzero(np.any(forces, axis=0))).size:
        raise _missing("tendons", model.tendon(tendons[0]))


def _add_joint(body: Element, model: Any, number: int) -> None:
    joint, dof = model.joint(number), model.jnt_dofadr[number]
    shape = kind(mujoco.mjtJoint, joint.type[0])
    values = {
        "name": f"joint{number}",
        "armature": model.dof_armature[dof],
        "frictionloss": model.dof_frictionloss[dof],
    }
    if shape in ("hinge", "slide"):
        values |= {"axis": joint.axis, "ref": joint.qpos0, "damping": model.dof_damping[dof]}
        values |= {"stiffness": joint.stiffness, "springref": joint.qpos_spring}
    elif model.dof_damping[dof] or joint.stiffness[0]:
        raise _missing(f"bodies on {shape} joints with damping or stiffness", model.body(model.jnt_bodyid[number]))
    if joint.limited[0]:
        values |= {"range": joint.range, "margin": joint.margin}
        values |= {"solreflimit": model.jnt_solref[number], "solimplimit": model.jnt_solimp[number]}
    _add(body, "joint", type=shape, pos=joint.pos, **values)


def _add_geom(body: Element, assets: Element, model: Any, number: int) -> None:
    geom, name = model.geom(number), f"geom{number}"
    shape, asset = kind(mujoco.mjtGeom, geom.type[0]), geom.dataid[0]
    values = {key: getattr(model, f"geom_{key}")[number] for key in _GEOM_FIELDS}
    if shape == "mesh":
        _add(assets, "mesh", name=name, **_hull(model, asset))
    elif shape == "hfield":
        field = model.hfield(asset)  # whose rows MJCF lists from the far side
        _add(assets, "hfield", name=name, nrow=field.nrow, ncol=field.ncol, size=field.size, elevation=field.data[::-1])
    elif shape == "sdf":
        raise _missing("signed distance fields", geom)
    # MuJoCo's planes are all endless, whatever size they are drawn.
    values |= {shape: name} if shape in ("mesh", "hfield") else {"size": [0, 0, 1] if shape == "plane" else geom.size}
    _add(body, "geom", name=name, type=shape, **values)


def _hull(model: Any, mesh: int) -> dict[str, Array]:
    """The convex hull, which is what collides."""
    vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    if model.mesh_graphadr[mesh] < 0:
        return {"vertex": vertices, "face": model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]}
    graph = model.mesh_graph[model.mesh_graphadr[mesh] :]
    corners, faces = graph[:2]
    used, renumbered = np.unique(graph[2 + 3 * corners + 3 * faces :][: 3 * faces], return_inverse=True)
    return {"vertex": vertices[used], "face": renumbered}


def _add_contacts(contacts: Element, model: Any) -> None:
    for signature in model.exclude_signature:
        one, other = sorted(divmod(int(signature), 2**16))
        if not one:
            raise _missing("bodies excluded from contact with the world", model.body(other))
        _add(contacts, "exclude", body1=f"body{one}", body2=f"body{other}")
    for pair in map(model.pair, range(model.npair)):
        geoms = {"geom1": f"geom{pair.geom1[0]}", "geom2": f"geom{pair.geom2[0]}"}
        _add(contacts, "pair", condim=pair.dim, **geoms, **{key: getattr(pair, key) for key in _CONTACT_FIELDS})


def _add_equalities(equalities: Element, model: Any) -> None:
    for equality in map(model.equality, np.flatnonzero(model.eq_active0)):
        name, (one,), (other,) = kind(mujoco.mjtEq, equality.type[0]), equality.obj1id, equality.obj2id
        target = kind(mujoco.mjtObj, model.eq_objtype[equality.id])
        if name == "joint":
            values = {"joint1": f"joint{one}", "polycoef": equality.data[:5]}
            values |= {"joint2": f"joint{other}"} if other >= 0 else {}
        elif name == "connect" and target == "body":
            values = {"body1": f"body{one}", "anchor": equality.data[:3]} | ({"body2": f"body{other}"} if other else {})
        else:
            raise _missing(f"{name} equalities{' of sites' * (target == 'site')}", equality)
        _add(equalities, name, **values, solref=equality.solref, solimp=equality.solimp)


def _add_sensor(sensors: Element, bodies: list[Element], model: Any, number: int) -> None:
    def frame(role: str) -> dict[str, str]:
        """Always a site, since MotrixSim panics on the world's frame, and lacks the geoms that are for show."""
        target, site = getattr(model, f"sensor_{role}id")[number], f"{role}{number}"
        sort = kind(mujoco.mjtObj, getattr(model, f"sensor_{role}type")[number])
        if sort in ("body", "xbody"):
            _add(bodies[target], "site", name=site, quat=model.body_iquat[target] if sort == "body" else [1, 0, 0, 0])
        else:
            view = getattr(model, sort)(target)
            zone = {"type": kind(mujoco.mjtGeom, view.type[0]), "size": view.size} if sort == "site" else {}
            _add(bodies[view.bodyid[0]], "site", name=site, pos=view.pos, quat=view.quat, **zone)
        return {f"{role}type": "site", f"{role}name": site}

    name = kind(mujoco.mjtSensor, model.sensor_type[number])
    if name in _FRAME_SENSORS:
        values = frame("obj") | (frame("ref") if model.sensor_refid[number] >= 0 else {})
    elif name in _SITE_SENSORS:
        values = {"site": frame("obj")["objname"]}
    else:
        values = {"joint": f"joint{model.sensor_objid[number]}"}
    # MotrixSim gets an axis wrong relative to another frame, so axes are worked out from the orientation.
    _add(sensors, "framequat" if name in AXIS_SENSORS else name, name=f"sensor{number}", **values)
