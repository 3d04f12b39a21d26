"""Reading and writing LeRobot v3.0 datasets, without LeRobot."""

from headrace.lerobot.layout import Demonstration
from headrace.lerobot.reading import Dataset
from headrace.lerobot.writing import write

__all__ = ["Dataset", "Demonstration", "write"]
