"""Code generation for memory: where each value lies, and its loads, stores, copies and updates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kinegrad.compiler.cpu import machine, runtime
from kinegrad.compiler.cpu.builds import Build
from kinegrad.compiler.cpu.llvm_ir import FunctionWriter, literal, type_of
from kinegrad.compiler.ir.graph import BOOL, INDEX, Graph
from kinegrad.compiler.passes.allocation import ScratchLayout, stored_dtype
from kinegrad.compiler.passes.scheduling import Schedule

_Predicate = tuple[int, bool]  # a condition, and the value that it must have
_MAX_REPEATED_TABLE = 512  # elements of a table that each module may have its own copy of


def _contents(g: Graph, constant: int) -> bytes:
    if g.op[constant] == "table":
        return bytes(g.attr[constant])
    return np.full(g.size[constant], g.value[g.attr[constant][0]], g.dtype[constant]).tobytes()


@dataclass(eq=False)
class KernelContext:
    """What all the segments of one kernel have in common."""

    g: Graph
    schedule: Schedule
    scratch: ScratchLayout
    lanes: int
    arguments: int  # the results follow this many arguments in the table of pointers
    target: machine.Target
    is_callee: bool  # if so, its results stay in lanes
    callees: dict[int, Build]  # by `frame` node
    tables: dict[int, str] = field(default_factory=dict)
    loop_conditions: list[int] = field(default_factory=list)  # of the enclosing while loops

    def lanes_of(self, i: int) -> int:
        return self.lanes if i in self.schedule.varying else 1

    def home(self, buffer: int) -> int:
        """The first buffer that lay in this one's memory."""
        buffer = self.g.args[buffer][1] if self.g.op[buffer] == "final" else buffer
        return self.schedule.shared.get(buffer, buffer)


class MemoryAccess:
    """Reads and writes values, and remembers which it already has in registers."""

    def __init__(self, kernel: KernelContext, w: FunctionWriter) -> None:
        self.kernel, self.g, self.w = kernel, kernel.g, w
        # Keyed by (node, lanes). An entry of the table of pointers is under (~position, 0).
        self.registers: dict[tuple[int, int], str] = {}
        self.lane_addresses: dict[tuple[int, int], list[str]] = {}

    def value(self, i: int, lanes: int) -> str:
        g = self.g
        if i in g.value:
            return self.registers.setdefault((i, lanes), literal(g.value[i], g.dtype[i], lanes))
        i = g.args[i][1] if g.op[i] == "final" else i
        if (i, lanes) not in self.registers:
            if lanes != self.kernel.lanes_of(i):
                register = self.w.shuffle(self.value(i, 1), g.dtype[i], 1, [0] * lanes)
            elif g.is_fixed_load(i):
                register = self._load(i, lanes)
            else:
                register = self.w.let(f"load {type_of(g.dtype[i], lanes)}, ptr {self._address(i)}")
            self.registers[i, lanes] = register
        return self.registers[i, lanes]

    def assign(self, i: int, value: str) -> None:
        lanes = self.kernel.lanes_of(i)
        self.registers[i, lanes] = value
        if i in self.kernel.scratch.offsets:
            self.w.emit(f"store {type_of(self.g.dtype[i], lanes)} {value}, ptr {self._address(i)}")

    def _pointer(self, position: int) -> str:
        """The data of the argument or result at this position in the table of pointers."""
        if (~position, 0) not in self.registers:
            entry = self.w.offset("%io", position, "ptr")
            self.registers[~position, 0] = self.w.let(f"load ptr, ptr {entry}")
        return self.registers[~position, 0]

    def _address(self, i: int) -> str:
        g = self.g
        if g.op[i] == "operand":
            return self._pointer(g.attr[i])
        if g.op[i] in ("table", "fill"):
            if i not in self.kernel.tables:
                self.kernel.tables[i] = runtime.table(f"table{i}", _contents(g, i), g.dtype[i])
            self.w.declarations[self.kernel.tables[i]] = None
            self.w.is_pinned |= g.size[i] > _MAX_REPEATED_TABLE
            return f"@table{i}"
        if g.op[i] == "argument":
            return self._pointer(g.attr[i][0])
        if g.op[i] == "field":
            return self._word_address(g.args[i][0], g.attr[i])
        i = g.args[i][1] if g.op[i] == "final" else i
        return self.w.offset("%scratch", self.kernel.scratch.offsets[i])

    def _word_address(self, record: int, word: int) -> str:
        return self.w.offset(self._address(record), 4 * word * self.kernel.lanes_of(record))

    def _element_type(self, buffer: int) -> str:
        return type_of(stored_dtype(self.g.dtype[buffer]), self.kernel.lanes_of(buffer))

    def _element_address(self, buffer: int, index: int, offset: int) -> str:
        """The address of the element at `index + offset`, for a uniform index."""
        start, element = self._address(buffer), self._element_type(buffer)
        start = start if index in self.g.value else self._unchecked_offset(start, index, element)
        return self.w.offset(start, offset, element)

    def _lane_addresses(self, buffer: int, index: int, lanes: int) -> list[str]:
        """The address of each lane's element at a varying `index`."""
        if (buffer, index) not in self.lane_addresses:
            w, indices, addresses = self.w, self.value(index, lanes), []
            is_varying = self.kernel.lanes_of(buffer) > 1
            element = self._element_type(buffer)
            scalar = type_of(stored_dtype(self.g.dtype[buffer]))
            for lane in range(lanes):
                start = w.offset(self._address(buffer), lane * is_varying, scalar)
                lane_index = w.let(f"extractelement {type_of(INDEX, lanes)} {indices}, i32 {lane}")
                addresses.append(w.let(f"getelementptr {element}, ptr {start}, i32 {lane_index}"))
            self.lane_addresses[buffer, index] = addresses
        return self.lane_addresses[buffer, index]

    def _unchecked_offset(self, start: str, index: int, element: str) -> str:
        """An offset without `inbounds`: it may leave the buffer until a later one returns it."""
        return self.w.let(f"getelementptr {element}, ptr {start}, i32 {self.value(index, 1)}")

    def _load(self, i: int, lanes: int) -> str:
        g, w = self.g, self.w
        (buffer, index), stored = g.args[i], stored_dtype(g.dtype[i])
        element, kind = self._element_type(buffer), type_of(stored, lanes)
        if self.kernel.lanes_of(index) == 1:
            value = w.let(f"load {kind}, ptr {self._element_address(buffer, index, g.attr[i])}")
            return w.convert(value, stored, g.dtype[i], lanes)
        # One load for each lane. The gather instructions of x86 take about three times as long.
        value, scalar = "poison", type_of(stored)
        for lane, address in enumerate(self._lane_addresses(buffer, index, lanes)):
            item = w.let(f"load {scalar}, ptr {w.offset(address, g.attr[i], element)}")
            value = w.let(f"insertelement {kind} {value}, {scalar} {item}, i32 {lane}")
        return w.convert(value, stored, g.dtype[i], lanes)

    def _store(self, buffer: int, sources: Sequence[int], offset: int, stride: int) -> None:
        g, w, element, item = self.g, self.w, self._element_type(buffer), sources[0]
        address = self._address(buffer)
        if len(sources) > 1:
            address = self._unchecked_offset(address, sources[1], f"[{stride} x {element}]")
        address, lanes = w.offset(address, offset, element), self.kernel.lanes_of(buffer)
        stored = stored_dtype(g.dtype[buffer])
        if item in g.size:
            self._copy_to(address, lanes, item)
        else:
            value = w.convert(self.value(item, lanes), g.dtype[item], stored, lanes)
            # Volatile, or LLVM spends quadratic time on merging and reordering a run of stores.
            w.emit(f"store volatile {element} {value}, ptr {address}")

    def _copy(self, target: int, source: int, where: _Predicate | None = None) -> None:
        self._copy_to(self._address(target), self.kernel.lanes_of(target), source, where)

    def _copy_to(
        self, address: str, lanes: int, source: int, where: _Predicate | None = None
    ) -> None:
        """Copy a buffer, in all lanes or in those `where` a condition has a value."""
        g, w = self.g, self.w
        stored, source_lanes = stored_dtype(g.dtype[source]), self.kernel.lanes_of(source)
        constant = g.attr[source][0] if g.op[source] == "fill" else None
        if constant == g.undefined(g.dtype[source]):
            return
        if constant is None and where is None and source_lanes == lanes:
            w.memcpy(address, self._address(source), g.size[source] * int(stored[1]) * lanes)
            return
        if constant is not None and where is None and stored == g.dtype[source]:
            w.fill(address, g.value[constant], stored, g.size[source] * lanes)
            return
        kind, start = type_of(stored, lanes), "" if constant is not None else self._address(source)
        mask = self.value(where[0], lanes) if where else None
        label, k = w.begin_loop()
        if constant is None:
            element = type_of(stored, source_lanes)
            value = w.let(f"load {element}, ptr {w.offset(start, k, element)}")
            value = value if source_lanes == lanes else w.shuffle(value, stored, 1, [0] * lanes)
        else:
            value = w.convert(self.value(constant, lanes), g.dtype[constant], stored, lanes)
        destination = w.offset(address, k, kind)
        if where:
            yes, no = (value, w.let(f"load {kind}, ptr {destination}"))[:: 1 if where[1] else -1]
            value = w.let(f"select {type_of(BOOL, lanes)} {mask}, {kind} {yes}, {kind} {no}")
        w.emit(f"store {kind} {value}, ptr {destination}")
        w.end_loop(label, k, g.size[source])

    def _write_window(self, update: int) -> None:
        g, w, kernel = self.g, self.w, self.kernel
        (source, index, condition, *items), lanes = g.args[update], kernel.lanes_of(update)
        if kernel.home(source) != kernel.home(update):
            self._copy(update, source)
        stored, kind = stored_dtype(g.dtype[update]), self._element_type(update)
        values = [w.convert(self.value(i, lanes), g.dtype[i], stored, lanes) for i in items]
        offsets, adds = g.attr[update]

        def write(start: str, mask: str | None) -> None:
            for offset, value in zip(offsets, values, strict=True):
                address = w.offset(start, offset, kind)
                old = w.let(f"load {kind}, ptr {address}") if adds or mask else ""
                new = w.operate("add", [old, value], stored, lanes) if adds else value
                if mask:
                    new = w.let(f"select {type_of(BOOL, lanes)} {mask}, {kind} {new}, {kind} {old}")
                w.emit(f"store volatile {kind} {new}, ptr {address}")

        if kernel.lanes_of(index) > 1:
            start, indices = self._address(update), self.value(index, lanes)
            with w.each_distinct(indices, self.value(condition, lanes), lanes) as (k, mask):
                write(w.let(f"getelementptr {kind}, ptr {start}, i32 {k}"), mask)
        elif kernel.lanes_of(condition) > 1:
            write(self._element_address(update, index, 0), self.value(condition, lanes))
        else:
            start = self._element_address(update, index, 0)
            done = w.begin_if(self.value(condition, 1))
            write(start, None)
            w.end_if(done)

    def _move_rows(self, direction: str, buffer: int, position: int) -> None:
        width = int(stored_dtype(self.g.dtype[buffer])[1])
        name = runtime.mover_name(direction, width, self.kernel.lanes_of(buffer))
        self.w.declarations[f"declare void @{name}(ptr, ptr, i64, i64, i64)"] = None
        addresses = f"ptr {self._address(buffer)}, ptr {self._pointer(position)}"
        self.w.emit(
            f"call void @{name}({addresses}, i64 {self.g.size[buffer]}, i64 %first, i64 %rows)"
        )
