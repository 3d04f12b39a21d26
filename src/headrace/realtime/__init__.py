"""The robot's side of a real-time run. This needs only the base install."""

from headrace.realtime.clock import Clock
from headrace.realtime.limits import Limits
from headrace.realtime.robot import Absolute, Feedback, Mark, Residual, Robot
from headrace.realtime.session import Played, play

__all__ = ["Absolute", "Clock", "Feedback", "Limits", "Mark", "Played", "Residual", "Robot", "play"]
