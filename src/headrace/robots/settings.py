"""What every robot task can be told, as `env.kwargs`."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, ValidationError

from headrace.config import Float, Int, Section, key
from headrace.errors import InputError

Amount = Annotated[Float, Field(ge=0)]
ByJoint = Amount | dict[str, Amount] | None
"""One value for all joints, or values by pattern, of which a later one wins."""


class Randomise(Section):
    """Each is the half-width of a uniform draw, made anew for each episode. 0 turns it off."""

    base_mass: Amount = key(0.0, "Added to the base's mass, in kg.")
    centre_of_mass: Amount = key(0.0, "Added to the base's centre of mass along each axis, in m.")
    link_masses: Amount = key(0.1, "Each body's mass, as a share.", lt=1)
    gains: Amount = key(0.1, "Each servo's stiffness and damping, as a share.", lt=1)
    friction: Amount = key(0.2, "The sliding friction of all geoms, as a share. A `<pair>` keeps its own.", lt=1)
    armature: Amount = key(0.2, "Each joint's armature, as a share.", lt=1)
    push: Amount = key(0.0, "Added to the base's velocity along x and y at each push, in m/s.")
    push_seconds: Float = key(5.0, "The mean time between pushes.", gt=0)
    noise: Amount = key(1.0, "Multiplies each observation's own noise, which is drawn at every step.")
    delay: Amount = key(0.5, "The share of episodes in which actions take effect one step late.", le=1)


class Settings(Section):
    backend: Literal["mujoco", "motrix"] = key("mujoco", "The physics.")
    model: Path = key(..., "The robot, as an MJCF or URDF file.")
    joints: tuple[str, ...] = key(
        (),
        "Those that actions drive, in order. Empty: all with actuators, or else all. Others are held.",
    )
    home: dict[str, Float] = key({}, "Joint positions by pattern, on top of the model's `home` or first keyframe.")
    stiffness: ByJoint = key(None, "Of the position servos. Unset: the model's own.")
    damping: ByJoint = key(None, "Of the position servos. Unset: the model's own.")
    effort: ByJoint = key(None, "The servos' most torque or force, with 0 for no limit. Unset: the model's own.")
    armature: ByJoint = key(None, "The rotors' reflected inertia. Unset: the model's own.")
    control_seconds: Float = key(0.02, "Between actions.", ge=1e-4, le=1)
    substeps: Int = key(2, "Steps of physics for each action.", ge=1, le=1000)
    episode_seconds: Float = key(20.0, "The time limit.", gt=0)
    action_scale: Float = key(0.25, "A servo's target is its home position plus this times the action.", gt=0)
    action_limit: Float = key(4.0, "Actions are within plus and minus this.", gt=0)
    history: Int = key(1, "How many of the latest observations the policy sees, oldest first.", ge=1, le=64)
    rewards: dict[str, Float] = key({}, "Weights by name, in place of the task's own. 0 leaves a term out.")
    randomise: Randomise = Field(default_factory=Randomise)


_BY_JOINT = "stiffness", "damping", "effort", "armature"
S = TypeVar("S", bound=Settings)


def read(kind: type[S], defaults: Mapping[str, Any], given: Mapping[str, Any]) -> S:
    """`given` on top of `defaults`. A name such as `rewards.pose`, as a flag has it, is one entry of a table."""
    values = dict(defaults)
    for name, value in sorted(given.items(), key=lambda item: "." in item[0]):  # TOML does not keep their order
        name, dot, entry = name.partition(".")
        require_known(name, kind.model_fields, "setting")
        value = {entry: value} if dot else value
        if isinstance(value, Mapping) and isinstance(values.get(name), int | float) and name in _BY_JOINT:
            values[name] = {"*": values[name]}
        both_tables = isinstance(value, Mapping) and isinstance(values.get(name), Mapping)
        values[name] = {**values[name], **value} if both_tables else value
    if isinstance(values.get("randomise"), Mapping):
        for name in values["randomise"]:
            require_known(name, Randomise.model_fields, "randomisation")
    try:
        return kind.model_validate(values)
    except ValidationError as failure:
        error = failure.errors()[0]
        where = ".".join(str(part) for part in error["loc"] if "[" not in str(part))  # not a union's branches
        raise InputError(f"{where}: {error['msg'][0].lower()}{error['msg'][1:]}") from None


def require_known(name: str, known: Iterable[str], what: str) -> None:
    if name not in (known := list(known)):
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known[:40]) or 'none'}"
        raise InputError(f"unknown {what} {name!r}: {hint}")
