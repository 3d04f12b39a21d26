"""One step of a batch of slots, in memory and on the wire."""

from typing import NamedTuple

import numpy as np

from headrace import codec
from headrace.codec import Array, Arrays
from headrace.errors import InputError
from headrace.spaces import Spaces, conform, finite, read_array, read_arrays
from headrace.v1 import play_pb2 as pb

MAX_MEASURES = MAX_NAME = 64


class Endings(NamedTuple):
    """The episodes that ended in a step: one entry or row for each."""

    slots: Array  # increasing
    terminated: Array  # false if the episode was only cut short
    observation: Arrays  # the last one of the episode
    success: Array | None = None
    measures: Arrays | None = None  # numbers to log, by name
    diverged: Array | None = None  # whether this step broke the simulation, and so is not to be trained on


class Step(NamedTuple):
    """What follows an action. A slot whose episode ended has already been reset."""

    observation: Arrays  # [slots, ...]
    reward: Array  # [slots]
    endings: Endings | None = None

    def conformed(self, spaces: Spaces) -> "Step":
        """This step in the spaces' own types. Refuses values that would spoil training."""
        endings = self.endings
        if endings:
            measures = {
                name: finite(values, f"the measure {name!r}") for name, values in (endings.measures or {}).items()
            }
            endings = endings._replace(observation=conform(spaces.observation, endings.observation), measures=measures)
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
            codec.write_all(message.measures, endings.measures or {})
            if endings.diverged is not None:
                message.diverged.extend(endings.diverged.tolist())
        return request

    @classmethod
    def from_proto(cls, message: pb.Step, spaces: Spaces, slots: int) -> "Step":
        """Checks the message's structure. `conformed` checks its values."""
        observation = read_arrays(spaces.observation, message.observation, slots)
        reward = read_array(message.reward, "reward", (slots,))
        count = len(message.ended)
        if len(message.terminated) != count or {len(message.success), len(message.diverged)} - {0, count}:
            raise InputError("terminated, and success and diverged if given, need one entry for each slot in ended")
        if not count:
            return cls(observation, reward)
        ended = np.array(message.ended[: slots + 1])
        if ended[-1] >= slots or (ended[1:] <= ended[:-1]).any():
            raise InputError(f"ended must list slots below {slots} in increasing order")
        try:
            final = read_arrays(spaces.observation, message.final_observation, count)
        except InputError as error:
            raise InputError(f"final_observation: {error}") from None
        if len(message.measures) > MAX_MEASURES or any(len(name) > MAX_NAME for name in message.measures):
            raise InputError(f"a step may have {MAX_MEASURES} measures, with names of up to {MAX_NAME} characters")
        measures = {name: read_array(tensor, name, (count,)) for name, tensor in message.measures.items()}
        success, diverged = (np.array(flags[:]) if flags else None for flags in (message.success, message.diverged))
        terminated = np.array(message.terminated[:])
        return cls(observation, reward, Endings(ended, terminated, final, success, measures, diverged))
