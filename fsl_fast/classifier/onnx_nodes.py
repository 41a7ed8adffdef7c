"""ONNX nodes that are written as arithmetic, for the parts of a graph that have no PyTorch code to trace."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper


@dataclass
class Nodes:
    """The nodes that have been written so far. The names of their values start with `prefix`."""

    prefix: str
    written: list[NodeProto] = field(default_factory=list)
    _numbers: Iterator[int] = field(default_factory=count)

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> "Value":
        """Write a node, and return its output.

        Among the inputs, a Python number stands for a float64 constant, a list for an int64 one, and a NumPy value for
        one of its own type.
        """
        names = [self._as_value(each).name for each in inputs]
        output = self._new_value()
        self.written.append(helper.make_node(operator, names, [output.name], **attributes))
        return output

    def name(self, value: "Value", name: str) -> None:
        """Give a value the name by which the rest of the graph knows it."""
        self.written.append(helper.make_node("Identity", [value.name], [name]))

    def loop(self, steps: "Value", start: "Value", step: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Write `for number in range(steps): state = step(number, state)`, for a state in int32."""
        number, goes_on, state = self._new_value(), self._new_value(), self._new_value()
        outer, self.written = self.written, []
        next_state = step(number, state)
        still_goes_on = self.add("Identity", goes_on)
        describe = helper.make_tensor_value_info
        inputs = [
            describe(number.name, TensorProto.INT64, []),
            describe(goes_on.name, TensorProto.BOOL, []),
            describe(state.name, TensorProto.INT32, None),
        ]
        outputs = [
            describe(still_goes_on.name, TensorProto.BOOL, []),
            describe(next_state.name, TensorProto.INT32, None),
        ]
        body = helper.make_graph(self.written, "step", inputs, outputs)
        self.written = outer
        return self.add("Loop", steps.to(np.int64), np.True_, start, body=body)

    def choose(self, condition: "Value", if_so: Callable[[], "Value"], if_not: Callable[[], "Value"]) -> "Value":
        """Write `if_so() if condition else if_not()`, for results in uint8."""
        outer, branches = self.written, {}
        for name, write in (("then_branch", if_so), ("else_branch", if_not)):
            self.written = []
            result = helper.make_tensor_value_info(write().name, TensorProto.UINT8, None)
            branches[name] = helper.make_graph(self.written, name, [], [result])
        self.written = outer
        return self.add("If", condition, **branches)

    def _new_value(self) -> "Value":
        return Value(self, f"{self.prefix}_{next(self._numbers)}")

    def _as_value(self, given: Any) -> "Value":
        if isinstance(given, Value):
            return given
        if isinstance(given, list):
            given = np.array(given, dtype=np.int64)
        elif not isinstance(given, np.ndarray | np.generic):
            given = np.float64(given)
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(given)))


@dataclass(frozen=True)
class Value:
    """A tensor of the graph. Arithmetic on it writes nodes."""

    nodes: Nodes
    name: str

    def apply(self, operator: str, *others: Any, **attributes: Any) -> "Value":
        return self.nodes.add(operator, self, *others, **attributes)

    def to(self, dtype: type) -> "Value":
        return self.apply("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def length(self, axis: int) -> "Value":
        """Return the length of an axis, as a float64 scalar."""
        return self.apply("Shape").apply("Gather", np.int64(axis)).to(np.float64)

    def floor(self) -> "Value":
        return self.apply("Floor")

    def round(self) -> "Value":
        """Round halves to even, as Python does."""
        return self.apply("Round")

    def at_least(self, other: Any) -> "Value":
        return self.apply("Max", other)

    def at_most(self, other: Any) -> "Value":
        return self.apply("Min", other)

    def where(self, condition: "Value", otherwise: Any) -> "Value":
        return self.nodes.add("Where", condition, self, otherwise)

    def __add__(self, other: Any) -> "Value":
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply("Div", other)

    def __lt__(self, other: Any) -> "Value":
        return self.apply("Less", other)

    def __gt__(self, other: Any) -> "Value":
        return self.apply("Greater", other)

    def __and__(self, other: "Value") -> "Value":
        return self.apply("And", other)

    def __or__(self, other: "Value") -> "Value":
        return self.apply("Or", other)
