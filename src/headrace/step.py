"""One step of a batch of slots, in memory and on the wire."""

from typing import NamedTuple

import numpy as np

from headrace import codec
from headrace.codec import Array, Arrays
from headrace.errors import InputError
from headrace.spaces import Spaces, conform, finite, read_array, read_arrays
from headrace.v1 import play_pb2 as pb


class Endings(NamedTuple):
    """The episodes that ended in a step: one entry or row for each."""

    slots: Array  # increasing
    terminated: Array  # false if the episode was only cut short
    observation: Arrays  # the last one of the episode
    success: Array | None = None


class Step(NamedTuple):
    """What follows an action. A slot whose episode ended has already been reset."""

    observation: Arrays  # [slots, ...]
    reward: Array  # [slots]
    endings: Endings | None = None

    def conformed(self, spaces: Spaces) -> "Step":
        """This step in the spaces' own types. Refuses values that would spoil training."""
        endings = self.endings
        if endings:
            endings = endings._replace(observation=conform(spaces.observation, endings.observation))
        return Step(conform(spaces.observation, self.observation), finite(self.reward, "reward"), endings)

    def to_request(self) -> pb.PlayRequest:
        request = pb.PlayRequest()
        message = request.step
        codec.write_all(message.observation, self.observation)
        codec.write(message.reward, self.reward)
        if endings := self.endings:
            message.ended.extend(endings.slots.tolist())
            message.terminated.extend(endings.terminated.tolist())
            codec.write_all(message.final_observation, endings.observation)
            if endings.success is not None:
                message.success.extend(endings.success.tolist())
        return request

    @classmethod
    def from_proto(cls, message: pb.Step, spaces: Spaces, slots: int) -> "Step":
        """Checks the message's structure. `conformed` checks its values."""
        observation = read_arrays(spaces.observation, message.observation, slots)
        reward = read_array(message.reward, "reward", (slots,))
        count, successes = len(message.ended), len(message.success)
        if len(message.terminated) != count or successes not in (0, count):
            raise InputError("terminated, and success if given, need one entry for each slot in ended")
        if not count:
            return cls(observation, reward)
        ended = np.array(message.ended[: slots + 1])
        if ended[-1] >= slots or (ended[1:] <= ended[:-1]).any():
            raise InputError(f"ended must list slots below {slots} in increasing order")
        try:
            final = read_arrays(spaces.observation, message.final_observation, count)
        except InputError as error:
            raise InputError(f"final_observation: {error}") from None
        success = np.array(message.success[:]) if successes else None
        return cls(observation, reward, Endings(ended, np.array(message.terminated[:]), final, success))
