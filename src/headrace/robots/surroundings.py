"""The ground under a robot, and a camera that follows it."""

from typing import Any

import mujoco

from headrace.codec import Array
from headrace.robots.scene import Scene

FLOOR = "headrace_floor"
_WIDTH, _HEIGHT = 640, 480


def add_floor(spec: Any) -> Any:
    """Adds a light, and a chequered plane at height 0 in place of any that the model has. Returns the plane."""
    for geom in [geom for geom in spec.worldbody.geoms if geom.type == mujoco.mjtGeom.mjGEOM_PLANE]:
        move_pairs(spec, geom.name, FLOOR)
        spec.delete(geom)
    texture = spec.add_texture(name=FLOOR, type=mujoco.mjtTexture.mjTEXTURE_2D, width=64, height=64)
    texture.builtin, texture.rgb1, texture.rgb2 = mujoco.mjtBuiltin.mjBUILTIN_CHECKER, [0.7] * 3, [0.55, 0.58, 0.62]
    material = spec.add_material(name=FLOOR, texuniform=True, texrepeat=[2, 2], specular=0)
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = FLOOR
    spec.worldbody.add_light(pos=[0, 0, 4], dir=[0.3, 0.4, -1], type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
    floor = add_ground(spec, FLOOR)
    floor.type, floor.size = mujoco.mjtGeom.mjGEOM_PLANE, [0, 0, 0.05]
    return floor


def move_pairs(spec: Any, old: str, new: str) -> None:
    """Makes the model's listed contacts with one geom be with another."""
    for pair in spec.pairs:
        pair.geomname1, pair.geomname2 = (new if name == old else name for name in (pair.geomname1, pair.geomname2))


def add_ground(spec: Any, name: str) -> Any:
    """A geom that looks and collides as the floor does, whatever the file's defaults. Its shape is still to be set."""
    return spec.worldbody.add_geom(
        name=name, material=FLOOR, rgba=[0.5, 0.5, 0.5, 1], contype=1, conaffinity=1, group=0
    )


class Camera:
    """Draws any backend's state with MuJoCo's renderer, keeping the robot in the middle."""

    def __init__(self, scene: Scene) -> None:
        look = scene.model.vis
        look.global_.offwidth, look.global_.offheight = _WIDTH, _HEIGHT
        look.headlight.ambient, look.quality.shadowsize, look.quality.offsamples = [0.25] * 3, 0, 0
        self._scene, self._renderer = scene, mujoco.Renderer(scene.model, _HEIGHT, _WIDTH)
        self._data, self._view = scene.posed(scene.home), mujoco.MjvCamera()
        parts = scene.model.body_rootid[scene.model.geom_bodyid] == scene.base
        places = self._data.geom_xpos[parts]
        self._view.azimuth, self._view.elevation = 120, -18
        self._view.distance = 2.6 * (places.max(0) - places.min(0)).max() + 0.1

    def shoot(self, qpos: Array) -> Array:
        self._data.qpos[:] = qpos
        mujoco.mj_fwdKinematics(self._scene.model, self._data)
        self._view.lookat = self._data.subtree_com[self._scene.base]
        self._renderer.update_scene(self._data, self._view)
        frame: Array = self._renderer.render()
        return frame

    def close(self) -> None:
        self._renderer.close()
