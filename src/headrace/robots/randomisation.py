"""Domain randomisation, and the random numbers of a batch of slots."""

from collections.abc import Sequence

import numpy as np

from headrace.codec import Array, Arrays
from headrace.errors import InputError
from headrace.models.noise import split, to_unit
from headrace.robots.physics import Physics
from headrace.robots.scene import Scene
from headrace.robots.settings import Settings

_NEEDS = {
    "base_mass": {"mass"},
    "centre_of_mass": {"centre"},
    "link_masses": {"mass"},
    "gains": {"stiffness", "damping"},
    "friction": {"friction"},
    "armature": {"armature"},
}


class Draws:
    """A generator for each slot, so that what happens in one does not depend on which others share its batch."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self._states = split(np.array(seeds, np.uint64), np.zeros(1))
        self._used = np.zeros(len(seeds), np.uint64)

    def uniform(self, slots: Array, low: Array | float = 0.0, high: Array | float = 1.0, *shape: int) -> Array:
        """[len(slots), *shape]. The bounds broadcast against that."""
        count = int(np.prod(shape))
        bits = split(self._states[slots, None], self._used[slots, None] + np.arange(count, dtype=np.uint64))
        self._used[slots] += np.uint64(count)
        values: Array = low + (high - low) * to_unit(bits).reshape(len(slots), *shape)
        return values

    def within(self, slots: Array, half_width: Array | float, *shape: int) -> Array:
        return self.uniform(slots, -half_width, half_width, *shape)


def require_support(settings: Settings, scene: Scene, physics: Physics) -> None:
    for name, needed in _NEEDS.items():
        if getattr(settings.randomise, name) and not needed <= physics.parameters:
            raise InputError(f"randomise.{name}: the {settings.backend} backend cannot do this, so set it to 0")
    lightest = scene.model.body_mass[scene.trunk] * (1 - settings.randomise.link_masses)
    if settings.randomise.base_mass and settings.randomise.base_mass >= lightest:
        raise InputError(f"randomise.base_mass must be less than the base's own mass, which may be {lightest:.3g} kg")


def draw_parameters(settings: Settings, scene: Scene, draws: Draws, slots: Array) -> Arrays:
    """For `Physics.set_parameters`. They always start from the model's own values."""
    widths, model, values = settings.randomise, scene.model, {}

    def scaled(nominal: Array, share: float) -> Array:
        return nominal * draws.uniform(slots, 1 - share, 1 + share, len(nominal))

    if widths.link_masses or widths.base_mass:
        values["mass"] = scaled(model.body_mass, widths.link_masses)
        values["mass"][:, scene.trunk] += draws.within(slots, widths.base_mass)
    if widths.centre_of_mass:
        values["centre"] = np.repeat(model.body_ipos[None], len(slots), axis=0)
        values["centre"][:, scene.trunk] += draws.within(slots, widths.centre_of_mass, 3)
    if widths.friction:
        values["friction"] = model.geom_friction[:, 0] * (1 + draws.within(slots, widths.friction, 1))
    if widths.armature:
        values["armature"] = scaled(model.dof_armature, widths.armature)
    if widths.gains:
        values["stiffness"] = scaled(scene.servos.stiffness, widths.gains)
        values["damping"] = scaled(scene.servos.damping, widths.gains)
    return values
