"""An ONNX graph with a batch axis of any size, built a node at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from headrace.codec import Array
from headrace.deploy.tracing import Value
from headrace.errors import InputError

OPSET, _IR_VERSION = 13, 7  # those of onnxruntime 1.6, since what is installed on a robot is often old
BATCH = "batch"


class Graph:
    """An operand is a `Value`, a constant, or the name that `add` returned. `rows` is the batch size of the trace."""

    def __init__(self, inputs: Mapping[str, Value], rows: int) -> None:
        self._inputs, self._rows = inputs, rows
        self.names = {value: name for name, value in inputs.items()}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *operands: Any, **attributes: Any) -> str:
        inputs, output = list(map(self._name, operands)), f"{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def elementwise(self, operator: str, *operands: Any) -> str:
        """For an operator that broadcasts, and so needs only one row of a constant."""
        return self.add(operator, *(x if isinstance(x, Value | str) else self._one_row(x) for x in operands))

    def cast(self, operand: Any, dtype: np.dtype[Any]) -> str:
        return self.add("Cast", operand, to=helper.np_dtype_to_tensor_dtype(dtype))

    def transpose(self, operand: Any, order: Sequence[Any]) -> Any:
        if list(order) == sorted(order):
            return operand
        if not isinstance(operand, Value | str):
            return np.transpose(operand, order)
        return self.add("Transpose", operand, perm=list(map(int, order)))

    def integers(self, values: Sequence[Any]) -> str:
        return self._constant(np.array(values, np.int64))

    def sizes(self, shape: Sequence[int], batch: int) -> str:
        """The shape, with `batch` in place of any size that grows with the batch."""
        return self.integers([batch if self._grows(size) else size for size in shape])

    def model(self, outputs: Mapping[str, Any]) -> onnx.ModelProto:
        for name, operand in outputs.items():
            self._nodes.append(helper.make_node("Identity", [self._name(operand)], [name]))
        inputs, results = (
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [BATCH, *x.shape[1:]])
                for name, x in end.items()
            ]
            for end in (self._inputs, outputs)
        )
        nodes, needed = [], set(outputs)
        for node in reversed(self._nodes):  # an operation may have results that nothing uses
            if node.output[0] in needed:
                nodes.append(node)
                needed.update(node.input)
        constants = [constant for constant in self._constants if constant.name in needed]
        graph = helper.make_graph(nodes[::-1], "policy", inputs, results, constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="headrace")

    def _grows(self, size: int) -> bool:
        return size > 0 and size % self._rows == 0

    def _name(self, operand: Any) -> str:
        if isinstance(operand, Value | str):
            return self.names[operand] if isinstance(operand, Value) else operand
        row = self._one_row(operand)
        if row.shape == operand.shape:
            return self._constant(row)
        batch = self.add("Gather", self.add("Shape", next(iter(self._inputs))), self.integers([0]))
        multiples = self.integers([size // self._rows * self._grows(size) for size in operand.shape])
        shape = self.add("Add", self.add("Mul", batch, multiples), self.sizes(operand.shape, batch=0))
        return self.add("Expand", row, shape)

    def _one_row(self, constant: Any) -> Array:
        array = np.asarray(constant)
        row = np.asarray(array[tuple(slice(1 if self._grows(size) else None) for size in array.shape)])
        if not np.array_equal(array, np.broadcast_to(row, array.shape), equal_nan=True):
            raise InputError("the policy cannot be exported, as it treats the rows of a batch differently")
        return row

    def _constant(self, array: Array) -> str:
        self._constants.append(numpy_helper.from_array(array, name := f"constant_{len(self._constants)}"))
        return name
