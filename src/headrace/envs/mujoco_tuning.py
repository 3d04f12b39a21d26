"""Making MuJoCo quicker and tidier, in ways that leave every bit of its results as it was."""

import ctypes
import warnings
from itertools import combinations
from typing import Any

import mujoco
import numpy as np

from headrace.codec import Array

_PHYSICS_FIELDS = ("qpos", "body_", "jnt_", "dof_", "geom_", "actuator_", "tendon_", "wrap_", "eq_")
_TIMER = ctypes.c_void_p.in_dll(ctypes.CDLL(mujoco._functions.__file__), "mjcb_time")
_COLLISION_SEARCH_FIELDS = ("contype", "conaffinity", "bvhadr", "bvhnum")
_BAD_STATE = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC", "CTRL")]


def stop_littering() -> None:
    """MuJoCo would leave a file of its warnings in the working directory."""
    settings = mujoco.MjLogConfig.get()
    settings.logto_file = False
    settings.set()


def diverged(batch: Any) -> Array:
    """[N]: which simulations have met a NaN since their last reset. MuJoCo restarts those, and says so only here."""
    found: Array = batch.warning[:, _BAD_STATE, 1].any(1)
    return found


def stop_profiler() -> None:
    """The Python bindings time each stage of each step, which is a quarter of a small model's work.

    Making an `MjData` starts them again. `set_mjcb_time(None)` does too, so this clears the C library's
    own callback, which is found through an extension module that links to it.
    """
    _TIMER.value = None


def with_listed_contacts(model: Any, path: str) -> Any:
    """The model, with each pair of geoms that may touch listed, so that no step has to search for them.

    `path` is the model's file, whose geoms must have equal priorities and no list of their own. If the
    model was changed after loading, it is returned as it is.
    """
    spec = mujoco.MjSpec.from_file(path)
    geoms = spec.geoms
    for number, geom in enumerate(geoms):
        geom.name, geom.contype, geom.conaffinity = f"geom {number}", 0, 0
    for pair in map(list, combinations(range(model.ngeom), 2)):
        if _may_touch(model, *pair):
            spec.add_pair(
                geomname1=geoms[pair[0]].name,
                geomname2=geoms[pair[1]].name,
                condim=model.geom_condim[pair].max(),
                friction=model.geom_friction[pair].max(0)[[0, 0, 1, 2, 2]],
                solref=model.geom_solref[pair].mean(0),
                solimp=model.geom_solimp[pair].mean(0),
                margin=model.geom_margin[pair].sum(),
            )
    with warnings.catch_warnings(action="ignore"):  # it has warned about this file once already
        listed = spec.compile()
    fields = [
        name for name in dir(model) if name.startswith(_PHYSICS_FIELDS) and not name.endswith(_COLLISION_SEARCH_FIELDS)
    ]
    if listed.opt != model.opt or not all(
        np.array_equal(getattr(listed, name), getattr(model, name)) for name in fields
    ):
        return model
    # One robot is one island, so looking for more only costs time.
    listed.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_ISLAND)
    return listed


def _may_touch(model: Any, one: int, other: int) -> bool:
    """MuJoCo's own filter: the masks must match, and the bodies be neither welded nor parent and child."""
    bodies = model.body_weldid[model.geom_bodyid[[one, other]]]
    parents = model.body_weldid[model.body_parentid[bodies]]
    related = bodies[0] == bodies[1] or (bodies.all() and (parents == bodies[::-1]).any())
    return not related and bool((model.geom_contype[[one, other]] & model.geom_conaffinity[[other, one]]).any())
