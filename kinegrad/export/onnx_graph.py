"""Translate a function of vectors to an ONNX graph that takes a batch of them.

Every tensor gets a leading axis. That of a constant has length 1, and broadcasts.
"""

from __future__ import annotations

import string
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from kinegrad.errors import UnsupportedError
from kinegrad.numerics.jax_shims import Equation, Program

_OPSET, _IR_VERSION = 17, 8  # which runtimes since 2022 read
_ELEMENTWISE = {
    **{
        x: x.title()
        for x in ("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "pow")
    },
    **{x: x.title() for x in ("exp", "log", "sqrt", "tanh", "sin", "cos", "erf", "floor", "ceil")},
    **{x: x.title() for x in ("and", "or", "not")},
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    **dict.fromkeys(("stop_gradient", "copy", "copy_p", "name"), "Identity"),
}
_Tensor = str | np.ndarray  # a node's output, or a constant without the leading axis


class OnnxGraph:
    """inputs, outputs: the name and the length of each of the program's float32 vectors."""

    def __init__(
        self, program: Program, inputs: Mapping[str, int], outputs: Mapping[str, int]
    ) -> None:
        self._nodes: list[Any] = []
        self._initializers: list[Any] = []
        self._batched = next(iter(inputs))
        for name, y in zip(outputs, self._add_program(program, [*inputs]), strict=True):
            self._nodes.append(helper.make_node("Identity", [self._full(y, 1)], [name]))
        ports = (
            [
                helper.make_tensor_value_info(k, TensorProto.FLOAT, ["batch", n])
                for k, n in x.items()
            ]
            for x in (inputs, outputs)
        )
        graph = helper.make_graph(
            self._nodes, "policy", next(ports), next(ports), self._initializers
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        self.model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = f"constant{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def _named(self, x: _Tensor) -> str:
        return x if isinstance(x, str) else self._constant(x[None], x.dtype)

    def _node(self, kind: str, *inputs: _Tensor, **attributes: Any) -> str:
        names, output = [*map(self._named, inputs)], f"{kind}{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def _reshaped(self, x: _Tensor, shape: Sequence[int]) -> _Tensor:
        if isinstance(x, np.ndarray):
            return x.reshape(shape)
        return self._node("Reshape", x, self._constant([0, *shape]))  # 0 keeps the batch

    def _full(self, x: _Tensor, rank: int) -> str:
        """With a row for each member of the batch."""
        batch = self._node("Shape", self._batched, end=1)
        return self._node(
            "Expand", x, self._node("Concat", batch, self._constant([1] * rank), axis=0)
        )

    def _add_program(self, program: Program, args: Sequence[_Tensor]) -> list[_Tensor]:
        values: dict[int, _Tensor] = program.constants | dict(
            zip(program.inputs, args, strict=True)
        )
        for eqn in program.equations:
            operands = [values[var] for var in eqn.inputs]
            if eqn.name in ("call", "custom_call"):
                used = eqn.params.get("operands", range(len(operands)))
                results = self._add_program(eqn.params["body"], [operands[k] for k in used])
            elif eqn.name == "split":
                sizes, axis = eqn.params["sizes"], eqn.params["axis"]
                parts = zip(np.cumsum(sizes) - sizes, np.cumsum(sizes), strict=True)
                results = [self._slice(operands[0], [a], [b], [axis], [1]) for a, b in parts]
            elif eqn.name == "unstack":
                x, axis, shape = operands[0], eqn.params["axis"], eqn.out_types[0].shape
                slices = (
                    self._slice(x, [k], [k + 1], [axis], [1]) for k in range(len(eqn.outputs))
                )
                results = [self._reshaped(part, shape) for part in slices]
            else:
                results = [self._of_arrays(eqn, *operands) or self._of_elements(eqn, operands)]
            values.update(zip(eqn.outputs, results, strict=True))
        return [values[var] for var in program.outputs]

    def _slice(self, x: _Tensor, starts: Any, ends: Any, axes: Any, steps: Any) -> str:
        return self._node("Slice", x, *map(self._constant, (starts, ends, np.add(axes, 1), steps)))

    def _of_arrays(self, eqn: Equation, *operands: _Tensor) -> str | None:
        p, shape, x = eqn.params, eqn.out_types[0].shape, operands[0] if operands else ""
        match eqn.name:
            case "reshape" | "squeeze" if p.get("dimensions") is None or eqn.name == "squeeze":
                return self._named(self._reshaped(x, shape))
            case "broadcast_in_dim":
                padded = np.ones(len(shape), int)
                padded[[*p["broadcast_dimensions"]]] = eqn.in_types[0].shape
                return self._node(
                    "Expand", self._reshaped(x, [*padded]), self._constant([1, *shape])
                )
            case "transpose":
                return self._node("Transpose", x, perm=[0, *(k + 1 for k in p["permutation"])])
            case "slice":
                steps = p["strides"] or [1] * len(shape)
                return self._slice(
                    x, p["start_indices"], p["limit_indices"], range(len(shape)), steps
                )
            case "concatenate":
                parts = [self._full(part, len(shape)) for part in operands]
                return self._node("Concat", *parts, axis=p["dimension"] + 1)
            case "stack":
                axis, each = p["axis"], eqn.in_types[0].shape
                rows = (self._reshaped(x, [*each[:axis], 1, *each[axis:]]) for x in operands)
                return self._node(
                    "Concat", *(self._full(x, len(shape)) for x in rows), axis=axis + 1
                )
            case "reduce_sum":
                return self._node("ReduceSum", x, self._constant(np.add(p["axes"], 1)), keepdims=0)
            case "reduce_max" | "reduce_min":
                axes = [k + 1 for k in p["axes"]]
                return self._node(eqn.name.title().replace("_", ""), x, axes=axes, keepdims=0)
            case "dot_general":
                return self._product(eqn, *operands)
        return None

    def _product(self, eqn: Equation, x: _Tensor, y: _Tensor) -> str:
        (contracted, batch), ranks = (
            eqn.params["dimension_numbers"],
            [len(t.shape) for t in eqn.in_types],
        )
        if (
            isinstance(y, np.ndarray)
            and y.ndim == 2
            and (contracted, batch) == (((ranks[0] - 1,), (0,)), ((), ()))
        ):
            return self._node("MatMul", x, self._constant(y, y.dtype))
        left, right = (
            [*string.ascii_lowercase[: ranks[0]]],
            [*string.ascii_lowercase[::-1][: ranks[1]]],
        )
        for j, k in (*zip(*contracted, strict=True), *zip(*batch, strict=True)):
            right[k] = left[j]
        result = [left[j] for j in batch[0]] + [
            k for k in left + right if (k in left) != (k in right)
        ]
        equation = "...{},...{}->...{}".format(*map("".join, (left, right, result)))
        return self._node(
            "Einsum", self._full(x, ranks[0]), self._full(y, ranks[1]), equation=equation
        )

    def _of_elements(self, eqn: Equation, operands: Sequence[_Tensor]) -> str:
        (shape, dtype), node = eqn.out_types[0], self._node
        args = [
            self._reshaped(x, [1] * len(shape)) if shape and not t.shape else x
            for x, t in zip(operands, eqn.in_types, strict=True)
        ]
        if eqn.name in _ELEMENTWISE:
            return node(_ELEMENTWISE[eqn.name], *args)
        one = np.ones([1] * len(shape), dtype)
        match eqn.name:
            case "convert_element_type":
                return node("Cast", *args, to=helper.np_dtype_to_tensor_dtype(dtype))
            case "select_n" if eqn.in_types[0].dtype == bool:
                return node("Where", args[0], args[2], args[1])
            case "clamp":
                return node("Min", node("Max", args[1], args[0]), args[2])
            case "ne":
                return node("Not", node("Equal", *args))
            case "square":
                return node("Mul", *args, *args)
            case "integer_pow":
                return node("Pow", *args, eqn.params["y"] * one)
            case "rsqrt":
                return node("Reciprocal", node("Sqrt", *args))
            case "expm1":
                return node("Sub", node("Exp", *args), one)
            case "log1p":
                return node("Log", node("Add", *args, one))
            case "erfc":
                return node("Sub", one, node("Erf", *args))
        raise UnsupportedError(
            f"The policy's network uses the operation '{eqn.name}', which has no form in ONNX. "
            "Export it with export.library instead."
        )
