"""Rough ground in levels of difficulty: a row of tiles, one for each.

A tile's bumps repeat, so a robot that leaves its middle is moved back by one period, and can walk on for ever.
"""

from typing import Any

import mujoco
import numpy as np

from headrace.codec import Array
from headrace.robots import surroundings

LEVELS = 6
_CELL = 0.2  # m
_PERIOD_CELLS, _TILE_CELLS = 30, 42
PERIOD, _TILE = _PERIOD_CELLS * _CELL, _TILE_CELLS * _CELL


class Terrain:
    """Level 0 is flat, and the last spans `roughness` metres from its deepest hollow to its highest top."""

    def __init__(self, roughness: float) -> None:
        random, angles = np.random.default_rng(0), np.arange(_PERIOD_CELLS) * (2 * np.pi / _PERIOD_CELLS)
        hills = np.sin(2 * angles)[:, None] * np.cos(2 * angles)
        bumps = hills + random.uniform(-0.6, 0.6, hills.shape)
        tile = np.pad((bumps - bumps.min()) / np.ptp(bumps), (0, _TILE_CELLS - _PERIOD_CELLS), mode="wrap")
        self._heights = np.hstack([tile * level for level in np.linspace(0, roughness, LEVELS)])  # [y, x]

    def furnish(self, spec: Any) -> None:
        rows, columns = self._heights.shape
        size = [(columns - 1) * _CELL / 2, (rows - 1) * _CELL / 2, self._heights.max(), 0.1]
        spec.add_hfield(name="headrace_terrain", nrow=rows, ncol=columns, size=size, userdata=self._heights.ravel())
        floor = surroundings.add_floor(spec)
        floor.contype = floor.conaffinity = 0
        floor.rgba = [0, 0, 0, 0]
        ground = surroundings.add_ground(spec, "headrace_terrain")
        surroundings.move_pairs(spec, floor.name, ground.name)
        ground.type, ground.hfieldname, ground.pos = mujoco.mjtGeom.mjGEOM_HFIELD, "headrace_terrain", [*size[:2], 0]

    def middles(self, levels: Array) -> Array:
        """[n, 2]."""
        middles: Array = np.outer(levels, [_TILE, 0]) + (_TILE - _CELL) / 2
        return middles

    def height(self, places: Array) -> Array:
        """Under `places` [..., 2], on the same triangles as MuJoCo's."""
        cells = (places / _CELL).clip(0, np.array(self._heights.shape[::-1]) - 1.001)
        corner = cells.astype(np.intp)
        (x, y), (across, along) = np.moveaxis(corner, -1, 0), np.moveaxis(cells - corner, -1, 0)
        near, far = self._heights[y, x], self._heights[y + 1, x + 1]
        side = self._heights[y + (along > across), x + (along <= across)]
        height: Array = near + (side - near) * np.maximum(across, along) + (far - side) * np.minimum(across, along)
        return height
