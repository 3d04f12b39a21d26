"""JAX's primitives as ONNX operators."""

from collections.abc import Callable, Mapping
from functools import partial
from string import ascii_lowercase
from typing import Any, NoReturn, TypeAlias

import numpy as np
import onnx
from jax.lax import RoundingMethod

from headrace.deploy.graph import Graph
from headrace.deploy.tracing import Operation, Program, Value
from headrace.errors import InputError

Rule: TypeAlias = Callable[[Graph, Operation], Any]
"""Adds an operation's nodes, and returns the name of its result, or a list if it has several."""


def translate(program: Program, names: Mapping[str, str]) -> onnx.ModelProto:
    """`names` are the model's for the program's inputs and outputs."""
    graph = Graph({names[key]: value for key, value in program.inputs.items()}, program.rows)
    for operation in program.operations:
        results = _RULES.get(operation.name, _refuse)(graph, operation)
        for output, result in zip(operation.outputs, results if isinstance(results, list) else [results], strict=True):
            graph.names[output] = graph.names[result] if isinstance(result, Value) else result
    return graph.model({names[key]: value for key, value in program.outputs.items()})


def _refuse(graph: Graph, op: Operation) -> NoReturn:
    form = "this form of " * (op.name in _RULES)
    raise InputError(f"the policy uses {form}the JAX primitive {op.name!r}, which cannot be exported to ONNX")


def _elementwise(operator: str, graph: Graph, op: Operation) -> str:
    return graph.elementwise(operator, *op.inputs)


def _number(op: Operation, value: float) -> Any:
    return np.array(value, op.outputs[0].dtype)


def _select(graph: Graph, op: Operation) -> str:
    if op.inputs[0].dtype != bool:
        _refuse(graph, op)
    which, if_false, if_true = op.inputs
    return graph.elementwise("Where", which, if_true, if_false)


def _round(graph: Graph, op: Operation) -> str:
    if op.params["rounding_method"] != RoundingMethod.TO_NEAREST_EVEN:
        _refuse(graph, op)
    return graph.add("Round", *op.inputs)


def _reduce(operator: str, graph: Graph, op: Operation) -> str:
    return graph.add(operator, *op.inputs, axes=op.params["axes"], keepdims=0)


def _position(operator: str, graph: Graph, op: Operation) -> str:
    return graph.cast(graph.add(operator, *op.inputs, axis=op.params["axes"][0], keepdims=0), op.outputs[0].dtype)


def _reshape(graph: Graph, op: Operation) -> str:
    return graph.add("Reshape", *op.inputs, graph.sizes(op.outputs[0].shape, batch=-1))


def _broadcast(graph: Graph, op: Operation) -> Any:
    x, shape = op.inputs[0], op.outputs[0].shape
    new = [axis for axis in range(len(shape)) if axis not in op.params["broadcast_dimensions"]]
    result = graph.add("Unsqueeze", x, graph.integers(new)) if new else x
    return result if np.prod(x.shape) == np.prod(shape) else graph.add("Expand", result, graph.sizes(shape, batch=1))


def _cut(graph: Graph, x: Value, starts: Any, ends: Any, strides: Any = None) -> Any:
    """Leaves whole axes unnamed, since the batch is one."""
    ranges = zip(starts, ends, range(len(starts)), strides or [1] * len(starts), strict=True)
    cuts = [(start, end, axis, step) for start, end, axis, step in ranges if (end - start, step) != (x.shape[axis], 1)]
    return graph.add("Slice", x, *map(graph.integers, zip(*cuts, strict=True))) if cuts else x


def _slice(graph: Graph, op: Operation) -> Any:
    return _cut(graph, op.inputs[0], op.params["start_indices"], op.params["limit_indices"], op.params["strides"])


def _split(graph: Graph, op: Operation) -> list[Any]:
    x, axis, parts = op.inputs[0], op.params["axis"], []
    starts, ends = [0] * len(x.shape), [*x.shape[:axis], 0, *x.shape[axis + 1 :]]
    for size in op.params["sizes"]:
        starts[axis], ends[axis] = ends[axis], ends[axis] + size
        parts.append(_cut(graph, x, starts, ends))
    return parts


def _stack(graph: Graph, op: Operation) -> str:
    axis = op.params["axis"]
    return graph.add("Concat", *(graph.add("Unsqueeze", x, graph.integers([axis])) for x in op.inputs), axis=axis)


def _pad(graph: Graph, op: Operation) -> str:
    before, after, between = zip(*op.params["padding_config"], strict=True)
    if any(between):
        _refuse(graph, op)
    return graph.add("Pad", op.inputs[0], graph.integers(before + after), op.inputs[1])


def _gather(graph: Graph, op: Operation) -> Any:
    """Only indexing along one axis, as in `x[:, indices]`."""
    (x, indices), numbers = op.inputs, op.params["dimension_numbers"]
    axis, rank = numbers.start_index_map[0], len(indices.shape) - 1
    plain = tuple(numbers.start_index_map) == tuple(numbers.collapsed_slice_dims) == (axis,)
    if not plain or tuple(op.params["slice_sizes"]) != (*x.shape[:axis], 1, *x.shape[axis + 1 :]):
        _refuse(graph, op)
    live = isinstance(indices, Value)
    indices = graph.add("Squeeze", indices, graph.integers([rank])) if live else np.asarray(indices)[..., 0]
    # ONNX puts the axes of the indices where the indexed one was, and JAX wherever `offset_dims` leave room.
    indexed = [place for place in range(len(op.outputs[0].shape)) if place not in numbers.offset_dims]
    places = [*numbers.offset_dims[:axis], *indexed, *numbers.offset_dims[axis:]]
    return graph.transpose(graph.add("Gather", x, indices, axis=axis), np.argsort(places).tolist())


def _dot(graph: Graph, op: Operation) -> str:
    (summed, batched), ranks = op.params["dimension_numbers"], [len(x.shape) for x in op.inputs]
    if ranks[1] == 2 and not batched[0] and list(map(list, summed)) == [[ranks[0] - 1], [0]]:
        return graph.add("MatMul", *op.inputs)
    left, right = list(ascii_lowercase[: ranks[0]]), list(ascii_lowercase[ranks[0] : sum(ranks)])
    for ours, theirs in zip([*summed[0], *batched[0]], [*summed[1], *batched[1]], strict=True):
        right[theirs] = left[ours]
    kept = [left[axis] for axis in batched[0]] + [
        letter for letter in left + right if (left + right).count(letter) == 1
    ]
    return graph.add("Einsum", *op.inputs, equation=f"{''.join(left)},{''.join(right)}->{''.join(kept)}")


def _convolve(graph: Graph, op: Operation) -> Any:
    params, (*layouts, result_layout) = op.params, op.params["dimension_numbers"]
    if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1:
        _refuse(graph, op)
    result = graph.add(
        "Conv",
        *map(graph.transpose, op.inputs, layouts),
        strides=params["window_strides"],
        pads=np.transpose(params["padding"]).ravel().tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.transpose(result, np.argsort(result_layout).tolist())


def _pool(graph: Graph, op: Operation) -> Any:
    """Only over the middle axes of [N, ..., channels], as flax pools."""
    window, strides, pads = (op.params[name] for name in ("window_dimensions", "window_strides", "padding"))
    ones = {*op.params["base_dilation"], *op.params["window_dilation"], window[0], window[-1], strides[0], strides[-1]}
    if ones != {1} or len(window) < 3:
        _refuse(graph, op)
    layout = [0, len(window) - 1, *range(1, len(window) - 1)]
    x = graph.transpose(op.inputs[0], layout)
    sizes = {"kernel_shape": window[1:-1], "strides": strides[1:-1], "pads": np.transpose(pads[1:-1]).ravel().tolist()}
    if op.name == "reduce_window_max":
        result = graph.add("MaxPool", x, **sizes)
    else:
        result = graph.add(
            "Mul", graph.add("AveragePool", x, count_include_pad=1, **sizes), _number(op, np.prod(window))
        )
    return graph.transpose(result, np.argsort(layout).tolist())


_SAME_NAME = "abs add and ceil cos div elu erf exp floor log max min mul neg not or pow relu sign sin sqrt sub tanh"
_ELEMENTWISE = {name: name.capitalize() for name in _SAME_NAME.split()} | {
    "logistic": "Sigmoid",
    "eq": "Equal",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "lt": "Less",
    "le": "LessOrEqual",
}
_RULES: dict[str, Rule] = {
    **{name: partial(_elementwise, operator) for name, operator in _ELEMENTWISE.items()},
    "ne": lambda graph, op: graph.add("Not", graph.elementwise("Equal", *op.inputs)),
    "square": lambda graph, op: graph.add("Mul", *op.inputs, *op.inputs),
    "integer_pow": lambda graph, op: graph.add("Pow", *op.inputs, _number(op, op.params["y"])),
    "rsqrt": lambda graph, op: graph.add("Reciprocal", graph.add("Sqrt", *op.inputs)),
    "expm1": lambda graph, op: graph.add("Sub", graph.add("Exp", *op.inputs), _number(op, 1)),
    "log1p": lambda graph, op: graph.add("Log", graph.add("Add", *op.inputs, _number(op, 1))),
    "erfc": lambda graph, op: graph.add("Sub", _number(op, 1), graph.add("Erf", *op.inputs)),
    "round": _round,
    "select_n": _select,
    "convert_element_type": lambda graph, op: graph.cast(op.inputs[0], op.outputs[0].dtype),
    "reduce_sum": lambda graph, op: graph.add("ReduceSum", *op.inputs, graph.integers(op.params["axes"]), keepdims=0),
    "reduce_max": partial(_reduce, "ReduceMax"),
    "reduce_min": partial(_reduce, "ReduceMin"),
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast,
    "transpose": lambda graph, op: graph.transpose(op.inputs[0], op.params["permutation"]),
    "concatenate": lambda graph, op: graph.add("Concat", *op.inputs, axis=op.params["dimension"]),
    "stack": _stack,
    "slice": _slice,
    "split": _split,
    "pad": _pad,
    "gather": _gather,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "reduce_window_max": _pool,
    "reduce_window_sum": _pool,
}
