"""A JAX function of a batch as a flat list of operations, with all that does not depend on its inputs worked out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from headrace.spaces import Leaf

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "remat3"}
_KEPT_WHOLE = {"elu", "relu"}  # of `jax.nn`, for which ONNX has operators
_ONLY_RESIZE = {"reshape", "slice", "broadcast_in_dim", "convert_element_type", "copy", "stop_gradient"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "max": -np.inf, "min": np.inf}


@dataclass(frozen=True, eq=False)
class Value:
    """An array that is known only when the program runs. Any other operand is a constant."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Operation(NamedTuple):
    name: str  # of the JAX primitive
    inputs: list[Any]
    outputs: list[Value]
    params: Mapping[str, Any]
    run: Callable[..., Any]


class Program(NamedTuple):
    inputs: dict[str, Value]
    operations: list[Operation]
    outputs: dict[str, Any]
    rows: int
    """The batch size that was traced. A size is a multiple of this only if it grows with the batch."""


def trace(function: Callable[[Any], Mapping[str, Any]], leaves: Mapping[str, Leaf]) -> Program:
    """`function` maps a batch of the leaves to a dict of arrays.

    JAX's symbolic sizes would refuse any network that calls `len(x)`, so an unmistakable size stands for the batch.
    """
    single = _flat(function, leaves, 1)
    values = [value for operation in single.operations for value in (*operation.inputs, *operation.outputs)]
    sizes = {size for value in (*values, *single.inputs.values()) for size in value.shape if size}
    primes = (n for n in count(5) if all(n % divisor for divisor in range(2, n)))
    rows = next(prime for prime in primes if all(size % prime for size in sizes))
    return _pruned(_folded(_flat(function, leaves, rows)))


def _flat(function: Callable[[Any], Mapping[str, Any]], leaves: Mapping[str, Leaf], rows: int) -> Program:
    inputs = {key: Value((rows, *leaf.shape), leaf.dtype) for key, leaf in leaves.items()}
    shapes = {key: jax.ShapeDtypeStruct(value.shape, value.dtype) for key, value in inputs.items()}
    jaxpr, returned = jax.make_jaxpr(function, return_shape=True)(shapes)
    operations: list[Operation] = []
    results = _inline(jaxpr, jax.tree.leaves(inputs), operations)
    return _pruned(Program(inputs, operations, jax.tree.unflatten(jax.tree.structure(returned), results), rows))


def _inline(called: Any, arguments: Sequence[Any], operations: list[Operation]) -> list[Any]:
    """Appends the operations of a jaxpr and of all that it calls, and returns its results."""
    jaxpr = getattr(called, "jaxpr", called)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(called, "consts", ()), *arguments], strict=True))

    def read(atom: Any) -> Any:
        dtype = atom.aval.dtype
        return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        name, params, inputs = equation.primitive.name, equation.params, list(map(read, equation.invars))
        run = equation.primitive.bind
        if name == "jit" and params["name"] in _KEPT_WHOLE and len(inputs) == 1:
            name, params, run = params["name"], {}, getattr(jax.nn, params["name"])
        if name in _CALLS:
            outputs = _inline(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], inputs, operations)
        else:
            outputs = [Value(variable.aval.shape, variable.aval.dtype) for variable in equation.outvars]
            operations.append(Operation(name, inputs, outputs, params, run))
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _pruned(program: Program) -> Program:
    """Without the operations that no output needs."""
    needed, kept = set(map(id, program.outputs.values())), []
    for operation in reversed(program.operations):
        if not needed.isdisjoint(map(id, operation.outputs)):
            needed.update(map(id, operation.inputs))
            kept.append(operation)
    return program._replace(operations=kept[::-1])


def _folded(program: Program) -> Program:
    """With constants worked out, and without operations that change nothing, as sampling with fixed noise does."""
    replaced: dict[int, Any] = {}
    unshifted: dict[int, Value] = {}
    kept = []
    for operation in program.operations:
        inputs = [replaced.get(id(value), value) for value in operation.inputs]
        if operation.name == "concatenate":
            inputs = [value for value in inputs if 0 not in value.shape] or inputs
        if operation.name == "argmax":  # which adding the same to every element does not move
            inputs = [unshifted.get(id(inputs[0]), inputs[0])]
        if not any(isinstance(value, Value) for value in inputs):
            results = jax.tree.leaves(operation.run(*inputs, **operation.params))
            replaced.update(zip(map(id, operation.outputs), results, strict=True))
        elif (result := _shortcut(operation.name, inputs, operation.outputs[0])) is not None:
            replaced[id(operation.outputs[0])] = result
        else:
            kept.append(operation._replace(inputs=inputs))
            if operation.name == "add" and _fill(inputs[1]) is not None and _alike(inputs[0], operation.outputs[0]):
                unshifted[id(operation.outputs[0])] = inputs[0]
    outputs = {key: replaced.get(id(value), value) for key, value in program.outputs.items()}
    return program._replace(operations=kept, outputs=outputs)


def _shortcut(name: str, inputs: list[Any], output: Value) -> Any:
    """The result of an operation that need not be run, or else None."""
    if name == "mul" and 0 in map(_fill, inputs):
        return np.zeros(output.shape, output.dtype)
    same = None
    if name in _ONLY_RESIZE or (name == "concatenate" and len(inputs) == 1):
        same = inputs[0]
    elif name == "select_n" and (choice := _fill(inputs[0])) is not None:
        same = inputs[1 + int(choice)]
    elif name in _NEUTRAL and _fill(inputs[1]) == _NEUTRAL[name]:
        same = inputs[0]
    elif name in _NEUTRAL.keys() - {"sub", "div"} and _fill(inputs[0]) == _NEUTRAL[name]:
        same = inputs[1]
    return same if same is not None and _alike(same, output) else None


def _alike(one: Any, other: Value) -> bool:
    return bool(one.shape == other.shape and one.dtype == other.dtype)


def _fill(operand: Any) -> Any:
    """The number that fills a constant, if one does."""
    if isinstance(operand, Value) or not (array := np.asarray(operand)).size:
        return None
    return array.flat[0] if (array == array.flat[0]).all() else None
