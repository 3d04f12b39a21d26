"""Finding what a legged robot stands on, and how tall it stands."""

from collections.abc import Sequence

import mujoco
import numpy as np

from headrace.codec import Array
from headrace.errors import InputError
from headrace.robots import rotations
from headrace.robots.physics import Physics
from headrace.robots.scene import Scene
from headrace.robots.surroundings import FLOOR

_SOLE = 0.02  # m: geoms that reach this near to the lowest are part of a sole


class Feet:
    """`names` are bodies. Without any, the feet are the `count` bodies that reach the floor in the home pose."""

    def __init__(self, scene: Scene, names: Sequence[str], count: int) -> None:
        model, lifted = scene.model, scene.home.copy()
        lifted[2] += 10
        data, floor = scene.posed(lifted), model.geom(FLOOR).id
        solid = (model.geom_contype | model.geom_conaffinity) & 1
        for one, other in (model.pair_geom1, model.pair_geom2), (model.pair_geom2, model.pair_geom1):
            solid[one[model.geom_bodyid[other] == 0]] = 1
        geoms = np.flatnonzero(solid & (model.body_rootid[model.geom_bodyid] == scene.base))
        heights = np.array([mujoco.mj_geomDistance(model, data, floor, geom, 100, None) for geom in geoms])
        owners = model.geom_bodyid[geoms]
        lowest = heights.min(initial=np.inf)
        self.bodies = [scene.named("body", name).id for name in names] or np.unique(
            owners[heights < lowest + _SOLE]
        ).tolist()
        found = ", ".join(model.body(body).name for body in self.bodies) or "none"
        if len(set(self.bodies)) != count or not np.isin(self.bodies, owners).all():
            raise InputError(f"feet: the task needs {count} that collide with the floor, but has {found}: check home")

        self.standing_height = float(lifted[2] - lowest)
        """Of the base, in the home pose."""
        soles = [(owners == body) & (heights < heights[owners == body].min() + _SOLE) for body in self.bodies]
        centres = np.array([data.geom_xpos[geoms[sole]].mean(0) for sole in soles])
        self._offsets = rotations.unrotate(data.xquat[self.bodies], centres - data.xpos[self.bodies])
        self.at_home: Array = centres - [*centres[:, :2].mean(0), lowest]
        """[feet, 3]: their centres when standing, from the point on the floor between them."""
        self.up: Array = rotations.unrotate(data.xquat[self.bodies], np.array([0.0, 0.0, 1.0]))
        """[feet, 3]: which way is up in each foot's own frame, when it is flat."""

    def centres(self, physics: Physics) -> Array:
        """[N, feet, 3]."""
        turned = rotations.rotate(physics.body_orientations[:, self.bodies], self._offsets)
        centres: Array = physics.body_positions[:, self.bodies] + turned
        return centres
