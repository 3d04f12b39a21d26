"""Simulated robots for real-time runs: a gantry of slide joints with position servos, and three tasks for it."""

from headrace.gantry.cap import CameraCap, Cap
from headrace.gantry.seam import Seam
from headrace.gantry.toss import Toss

__all__ = ["CameraCap", "Cap", "Seam", "Toss"]
