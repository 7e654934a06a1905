"""The loop nests that run a program's `MapStep`s.

A routine reads its lengths, addresses and strides from a *descriptor*, a row of 32-bit integers. So
about a hundred routines serve the thousands of steps in a replan, whatever the robot's size.

    descriptor = the length of each axis, then an operand for the target and for each source
    operand    = base, offset [bytes], the stride of each axis [elements], then one for any shift

A base is a position in the table of pointers with which the arena begins.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kinegrad.compiler.cpu.llvm_ir import FunctionWriter, index_vector, literal, type_of
from kinegrad.compiler.cpu.segments import compute
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import BOOL, INDEX
from kinegrad.compiler.programs.steps import MapStep, ScalarFunction
from kinegrad.compiler.programs.views import ArrayView
from kinegrad.compiler.rules.elementwise import SCALAR_RULES
from kinegrad.compiler.rules.reductions import COMBINERS, identity_element

LANES = 4  # the same on every machine, and so is the order in which a sum is taken
Locate = Callable[[ArrayView], tuple[int, int]]  # gives the base and the offset of a view


class _OperandKind(NamedTuple):
    dtype: str
    stored: str
    is_vector: bool  # it is contiguous along the vector axis, and not the same in all lanes
    is_shifted: bool


class Routine(NamedTuple):
    """All that a routine's code depends on."""

    function: ScalarFunction
    reduction: str | None
    kept: int  # the number of leading axes that are not reduced
    rank: int
    vector_axis: int | None
    operands: tuple[_OperandKind, ...]


class _Axis(NamedTuple):
    length: int
    strides: tuple[int, ...]  # of each operand, and of each shift after its operand


def describe(step: MapStep, locate: Locate) -> tuple[Routine, list[int]]:
    """The routine that runs a step, and its descriptor."""
    operands = step.target, *step.sources
    views = [view for x in operands for view in (x, x.shift) if view]
    strides = zip(*(x.strides for x in views), strict=True)
    axes = [_Axis(n, s) for n, s in zip(step.target.shape, strides, strict=True) if n > 1]
    reduced = _joined([axis for axis in axes if step.reduction and not axis.strides[0]])
    kept = _joined([axis for axis in axes if not step.reduction or axis.strides[0]])
    axes = kept + reduced
    shifts = [flag for x in operands for flag in (False, True)[: 1 + bool(x.shift)]]

    def suits_vectors(k: int) -> bool:
        length, strides = axes[k]
        is_dense = all(
            s == 0 or (s == 1 and not shift) for s, shift in zip(strides, shifts, strict=True)
        )
        return length >= LANES and is_dense and (k >= len(kept) or strides[0] == 1)

    # The last vector of a row overlaps the one before, which would repeat an update in place.
    is_update = step.sources[0].buffer is step.target.buffer
    candidates = [] if is_update else [k for k in (len(axes) - 1, len(kept) - 1) if k >= 0]
    vector_axis = next(filter(suits_vectors, candidates), None)
    in_lanes = [0] * len(views) if vector_axis is None else axes[vector_axis].strides
    positions = [k for k, shift in enumerate(shifts) if not shift]
    kinds = tuple(
        _OperandKind(x.dtype, x.buffer.stored, in_lanes[k] == 1, x.shift is not None)
        for k, x in zip(positions, operands, strict=True)
    )
    descriptor = [axis.length for axis in axes]
    for k, view in enumerate(views):
        descriptor += [*locate(view), *(axis.strides[k] for axis in axes)]
    reduction = step.reduction if reduced else None
    return Routine(step.function, reduction, len(kept), len(axes), vector_axis, kinds), descriptor


def _joined(axes: Sequence[_Axis]) -> list[_Axis]:
    """Merge each axis with the next, if every operand runs through both as through one."""
    joined: list[_Axis] = []
    for length, strides in axes:
        if joined and joined[-1].strides == tuple(length * s for s in strides):
            length *= joined.pop().length
        joined.append(_Axis(length, strides))
    return joined


@functools.lru_cache(1024)
def routine_body(routine: Routine) -> FunctionWriter:
    """The code of a function with the parameters `ptr %arena` and `ptr %descriptor`."""
    return _RoutineWriter(routine).w


class _Cursor(NamedTuple):
    """An operand, or a shift, at some index of the outer loops."""

    address: str
    stored: str
    strides: list[str]


class _RoutineWriter:
    def __init__(self, routine: Routine) -> None:
        self.routine, self.w = routine, FunctionWriter({})
        self.lanes = 1 if routine.vector_axis is None else LANES
        self.dtype = routine.operands[0].dtype
        self._fields = itertools.count()
        self.lengths = [self._field() for _ in range(routine.rank)]
        stored = [s for x in routine.operands for s in (x.stored, INDEX)[: 1 + x.is_shifted]]
        self._kept_loops(0, [*map(self._cursor, stored)])

    def _field(self) -> str:
        return self.w.let(
            f"load i32, ptr {self.w.offset('%descriptor', next(self._fields), 'i32')}"
        )

    def _cursor(self, stored: str) -> _Cursor:
        w = self.w
        base = w.let(f"load ptr, ptr {w.offset('%arena', self._field(), 'ptr')}")
        return _Cursor(w.offset(base, self._field()), stored, [self._field() for _ in self.lengths])

    def _kept_loops(self, axis: int, cursors: Sequence[_Cursor]) -> None:
        if axis < self.routine.kept:
            count = self._count(axis)
            label, counter = self.w.begin_loop()
            self._kept_loops(axis + 1, self._moved(cursors, axis, self._index(axis, counter)))
            self.w.end_loop(label, counter, count)
            return
        target = self.routine.operands[0]
        lanes = self.lanes if target.is_vector else 1
        if self.routine.reduction:
            value = self._reduced_loops(axis, cursors, self._identity(), "")
            value = value if lanes == self.lanes else self._across_lanes(value)
        else:
            value = self._value(cursors)
        value = self.w.convert(value, target.dtype, target.stored, lanes)
        address, kind = self._addresses(cursors)[0], type_of(target.stored, lanes)
        self.w.emit(f"store {kind} {value}, ptr {address}, align {target.stored[1]}")

    def _reduced_loops(self, axis: int, cursors: Sequence[_Cursor], total: str, fresh: str) -> str:
        """`total`, combined with the values along the remaining axes, in the `fresh` lanes."""
        w, kind = self.w, type_of(self.dtype, self.lanes)
        if axis == self.routine.rank:
            value = self._value(cursors)
            if fresh:
                mask = f"{type_of(BOOL, LANES)} {fresh}"
                value = w.let(f"select {mask}, {kind} {value}, {kind} {self._identity()}")
            return self._combined(total, value)
        count = self._count(axis)
        label, counter = w.begin_loop()
        total = w.let(f"phi {kind} [{total}, %{label}.before], [%{label}.total, %{label}.latch]")
        index = self._index(axis, counter)
        if axis == self.routine.vector_axis:
            repeated = w.let(f"sub i32 {w.let(f'mul i32 {counter}, {LANES}')}, {index}")
            repeated = w.shuffle(repeated, INDEX, 1, [0] * LANES)
            fresh = w.let(f"icmp sge {index_vector(range(LANES))}, {repeated}")
        total = self._reduced_loops(axis + 1, self._moved(cursors, axis, index), total, fresh)
        w.emit(f"%{label}.total = bitcast {kind} {total} to {kind}")
        w.end_loop(label, counter, count)
        return total

    def _count(self, axis: int) -> str:
        if axis != self.routine.vector_axis:
            return self.lengths[axis]
        rounded = self.w.let(f"add i32 {self.lengths[axis]}, {LANES - 1}")
        return self.w.let(f"udiv i32 {rounded}, {LANES}")

    def _index(self, axis: int, counter: str) -> str:
        """The last vector of a row is moved back to end with the row."""
        if axis != self.routine.vector_axis:
            return counter
        last = self.w.let(f"sub i32 {self.lengths[axis]}, {LANES}")
        return self.w.operate("smin", [self.w.let(f"mul i32 {counter}, {LANES}"), last], INDEX, 1)

    def _moved(self, cursors: Sequence[_Cursor], axis: int, index: str) -> list[_Cursor]:
        w, operands = self.w, self.routine.operands
        if axis == self.routine.vector_axis:
            moves = [m for x in operands for m in (x.is_vector, False)[: 1 + x.is_shifted]]
            offsets: list[int | str] = [index if move else 0 for move in moves]
        else:
            offsets = [w.let(f"mul nsw i32 {index}, {x.strides[axis]}") for x in cursors]
        return [
            x._replace(address=w.offset(x.address, offset, type_of(x.stored)))
            for x, offset in zip(cursors, offsets, strict=True)
        ]

    def _addresses(self, cursors: Sequence[_Cursor]) -> list[str]:
        w, remaining, addresses = self.w, iter(cursors), []
        for x in self.routine.operands:
            address = next(remaining).address
            shift = w.let(f"load i32, ptr {next(remaining).address}") if x.is_shifted else 0
            addresses.append(w.offset(address, shift, type_of(x.stored)))
        return addresses

    def _value(self, cursors: Sequence[_Cursor]) -> str:
        w, values = self.w, []
        for x, address in zip(self.routine.operands[1:], self._addresses(cursors)[1:], strict=True):
            lanes = self.lanes if x.is_vector else 1
            value = w.let(f"load {type_of(x.stored, lanes)}, ptr {address}, align {x.stored[1]}")
            if lanes != self.lanes:
                value = w.shuffle(value, x.stored, 1, [0] * self.lanes)
            values.append((w.convert(value, x.stored, x.dtype, self.lanes), x.dtype))
        return _apply(w, self.routine.function, values, self.lanes)

    def _identity(self) -> str:
        g = GraphBuilder()
        identity = g.const(identity_element(str(self.routine.reduction), self.dtype), self.dtype)
        return literal(g.value[identity], self.dtype, self.lanes)

    def _combined(self, a: str, b: str) -> str:
        function = ScalarFunction(SCALAR_RULES[COMBINERS[str(self.routine.reduction)]])
        return _apply(self.w, function, [(a, self.dtype), (b, self.dtype)], self.lanes)

    def _across_lanes(self, total: str) -> str:
        for bit in range(LANES.bit_length() - 1):
            partners = [lane ^ 1 << bit for lane in range(LANES)]
            total = self._combined(total, self.w.shuffle(total, self.dtype, LANES, partners))
        return self.w.let(f"extractelement {type_of(self.dtype, LANES)} {total}, i32 0")


def _apply(
    w: FunctionWriter, function: ScalarFunction, args: Sequence[tuple[str, str]], lanes: int
) -> str:
    """Write a function of these registers, each with its dtype, and give the result's register."""
    g = GraphBuilder()
    registers = {g.new_node("input", dtype, (), None, 0): value for value, dtype in args}
    result = function.rule(g, *function.params, *registers)
    for i in range(result + 1):
        if i in g.value:
            registers[i] = literal(g.value[i], g.dtype[i], lanes)
        elif i not in registers:
            registers[i] = compute(w, g, i, [registers[a] for a in g.args[i]], lanes)
    return registers[result]
