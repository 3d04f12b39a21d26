"""The decorators that make a task's methods its observations and its reward terms."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from headrace.codec import Array
from headrace.errors import InputError

Method = TypeVar("Method", bound=Callable[[Any], Array])
Kind = Literal["observation", "privileged", "reward"]


class Term(NamedTuple):
    kind: Kind
    amount: float  # an observation's noise, or a reward's weight
    description: str


def _marking(kind: Kind, amount: float) -> Callable[[Method], Method]:
    if callable(amount):
        example = "@observation()" if kind == "observation" else "@reward(WEIGHT)"
        raise InputError(f"{getattr(amount, '__name__', 'a term')} must be marked with a call, as in {example}")

    def mark(method: Method) -> Method:
        vars(method)["term"] = Term(kind, amount, " ".join((method.__doc__ or "").split()))
        return method

    return mark


def observation(noise: float = 0.0) -> Callable[[Method], Method]:
    """A part [N, ...] of what the policy sees, to which uniform noise of this half-width is added.

    The method's docstring goes into the manifest of an export.
    """
    return _marking("observation", noise)


def privileged(method: Method) -> Method:
    """A part [N, ...] of what only critics see."""
    return _marking("privileged", 0.0)(method)


def reward(weight: float) -> Callable[[Method], Method]:
    """A term [N] of the reward, which is the weighted sum of them all, times `control_seconds`."""
    return _marking("reward", weight)


def declared(task: type, kind: Kind) -> dict[str, Term]:
    """By method name, in the order of their first definitions. Setting a name to None in a subclass removes it."""
    terms: dict[str, Term] = {}
    for name, member in (item for cls in reversed(inspect.getmro(task)) for item in vars(cls).items()):
        if member is None:
            terms.pop(name, None)
        elif isinstance(term := getattr(member, "term", None), Term):
            terms[name] = term
    return {name: term for name, term in terms.items() if term.kind == kind}
