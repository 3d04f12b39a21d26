"""A robot and bases simple enough to check by hand."""

import numpy as np

from headrace import codec
from headrace.realtime import Feedback, Limits
from headrace.v1 import robot_pb2 as pb


class Slider:
    """Goes where it is told, and gets the frame's number, from 1, as its reward."""

    def __init__(self, frames=None, mode="position", rate_hz=30.0, max_speed=1e6, camera=False):
        self.rate_hz, self.limits = rate_hz, Limits(mode, [-100, -100], [100, 100], max_speed)
        self.frames, self.camera, self.stops = frames, camera, 0
        self.reset(0)

    def reset(self, seed):
        self.issued = []
        return [0.5, -0.5]

    def observe(self):
        seen = {"frame": len(self.issued), "position": self.issued[-1] if self.issued else [0.5, -0.5]}
        return seen | ({"camera": np.full((20, 30, 3), 3 * len(self.issued), np.uint8)} if self.camera else {})

    def act(self, action):
        self.issued.append(action)
        return Feedback(len(self.issued), done=len(self.issued) == self.frames)

    def stop(self):
        self.stops += 1


def ramp(observation, horizon=12):
    """Frame f's action is (f, f / 10), whichever chunk has it."""
    frames = observation["frame"] + np.arange(horizon)
    return np.stack([frames, frames / 10], axis=1)


def with_token(observation):
    return {"actions": ramp(observation), "token": [observation["frame"], len(observation.get("prompt", ""))]}


def rules(window=3, mode="POSITION", max_windows=10, hold_windows=2):
    terms = pb.Terms(rate_hz=30, window=window, mode=f"ACTION_MODE_{mode}", base="toy")
    return pb.AttendResponse(terms=terms, max_windows=max_windows, hold_windows=hold_windows, stores=True)


def answer(request, actions=None):
    """Decision k's slot j is (k, j), unless there are other `actions`."""
    n = request.terms.window
    if actions is None:
        actions = np.stack([np.full(4 * n, request.decision), np.arange(4 * n)], axis=1)
    response = pb.DecideResponse(episode=request.episode, decision=request.decision)
    codec.write(response.actions, np.asarray(actions, float))
    codec.write(response.proposal.reference, np.zeros((2 * n, 2)))
    return response
