"""Write a library's C functions as LLVM IR: each gathers a program's ports, and calls it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from kinegrad.compiler.cpu import runtime
from kinegrad.compiler.cpu.llvm_ir import FunctionWriter
from kinegrad.compiler.frontend.row_function import compress
from kinegrad.compiler.ir.graph import INDEX
from kinegrad.compiler.libraries.interface import (
    CFunction,
    Channel,
    ErrorCode,
    LibraryInterface,
    NamedValues,
)
from kinegrad.compiler.libraries.memory_map import (
    CHANNEL_BYTES,
    DOUBLE,
    CompiledFunction,
    MemoryMap,
)

_DEFAULT_THREADS = 4  # at most, so that a robot's other programs keep some cores
_FRONT, _BACK, _LAST = 1, 2, 3  # fields of a channel in `instance.ll`


def _return_if(w: FunctionWriter, condition: str, result: str) -> None:
    done = w.begin_if(condition)
    w.emit(f"ret {result}")
    w.start(done)


def _refuse_null(w: FunctionWriter, pointers: Sequence[str], result: str = "") -> None:
    for pointer in pointers:
        is_null = w.let(f"icmp eq ptr {pointer}, null")
        _return_if(w, is_null, result or f"i32 {ErrorCode.NULL_ARGUMENT}")


def _table(name: str, data: bytes) -> str:
    return runtime.table(name, data + bytes(4 - len(data) % 4), INDEX)


class EntryPoints:
    """parts: the text of the module. public: the names of its C functions."""

    def __init__(
        self, name: str, interface: LibraryInterface, code: Mapping[CFunction, CompiledFunction]
    ) -> None:
        self.name, self.code, self.memory = name, code, MemoryMap(code)
        self.parts = [f"declare void @{x}(ptr, ptr, ptr)" for x in {c.run for c in code.values()}]
        self.parts.sort()
        self.public: list[str] = []
        self._add_lifetime()
        for suffix, function in interface.functions.items():
            self._add_function(suffix, function)
        if interface.values:
            self._add_names(interface.values)
            self._add_access("set", interface.values.assign)
            self._add_access("get", interface.values.fetch)

    def _define(self, w: FunctionWriter, suffix: str, parameters: str, result: str) -> None:
        self.public.append(symbol := f"{self.name}_{suffix}")
        self.parts.append(w.function(f"{result.split()[0]} @{symbol}({parameters})", result))

    def _add_lifetime(self) -> None:
        shared = next((x for f, x in self.code.items() if f.uses_threads), None)
        each, useful = (shared.scratch_bytes, shared.helpers) if shared else (0, 0)
        w = FunctionWriter({})
        sizes = f"i64 {self.memory.size}, i64 {each}, i32 %threads, i64 {useful}"
        w.emit(f"%instance = call ptr @open({sizes})")
        _refuse_null(w, ["%instance"], "ptr null")
        self._rewind(w, episodic_only=False)
        if shared:
            self._define(w, "create_with_threads", "i32 %threads", "ptr %instance")
        else:
            self.parts.append(w.function("internal ptr @create(i32 %threads)", "ptr %instance"))

        w = FunctionWriter({})
        cores = w.let("call i32 @count_cores()")
        threads = w.let(f"call i32 @llvm.smin.i32(i32 {cores}, i32 {_DEFAULT_THREADS})")
        creator = f"{self.name}_create_with_threads" if shared else "create"
        self._define(w, "create", "", "ptr " + w.let(f"call ptr @{creator}(i32 {threads})"))

        for suffix in ("reset", "destroy"):
            w = FunctionWriter({})
            _refuse_null(w, ["%instance"], "void")
            if suffix == "reset":
                self._rewind(w, episodic_only=True)
            else:
                w.emit("call void @close(ptr %instance)")
            self._define(w, suffix, "ptr %instance", "void")
        for k, place in enumerate(self.memory.channels.values()):
            if any(place.image):
                self.parts.append(_table(f"image{k}", place.image))

    def _rewind(self, w: FunctionWriter, episodic_only: bool) -> None:
        for k, (channel, place) in enumerate(self.memory.channels.items()):
            if channel.is_episodic or not episodic_only:
                w.emit(f"call void @rewind(ptr {w.offset('%instance', place.start)})")
                slot, size = w.offset("%instance", place.start + CHANNEL_BYTES), len(place.image)
                if any(place.image):
                    w.memcpy(slot, f"@image{k}", size)
                else:
                    w.emit(f"call void @llvm.memset.p0.i64(ptr {slot}, i8 0, i64 {size}, i1 0)")

    def _header_of(self, w: FunctionWriter, channel: Channel) -> str:
        return "ptr " + w.offset("%instance", self.memory.channels[channel].start)

    def _leaves(self, w: FunctionWriter, channels: Sequence[Channel], field: int) -> list[str]:
        pointers = []
        for channel in channels:
            place, header = self.memory.channels[channel], self._header_of(w, channel)
            slot = w.let(f"call ptr @slot({header}, i64 {field}, i64 {place.slot_bytes})")
            pointers += [w.offset(slot, offset) for offset in place.offsets]
        return pointers

    def _run(self, w: FunctionWriter, f: CFunction) -> str:
        """Call the program on the inputs that have been copied. Gives its result."""
        code, place = self.code[f], self.memory.functions[f]
        written = f.keeps if f.updates else ()
        for channel in f.follows:
            w.emit(f"call void @acquire({self._header_of(w, channel)})")
        arguments = self._leaves(w, f.keeps, _LAST) + self._leaves(w, f.follows, _FRONT)
        arguments += [w.offset("%instance", offset) for offset in place.inputs]
        ports = [*compress(arguments, code.reads), *self._leaves(w, written, _BACK)]
        ports += [w.offset("%instance", offset) for offset in (*place.outputs, place.result)]
        w.lines.insert(1, f"%io = alloca [{len(ports)} x ptr]")
        for k, port in enumerate(ports):
            w.emit(f"store ptr {port}, ptr {w.offset('%io', k, 'ptr')}")
        memory = f"ptr %io, ptr {w.offset('%instance', place.arena)}"
        if f.uses_threads:
            w.emit(f"call void @run_with_helpers(ptr @{code.run}, {memory}, ptr %instance)")
        else:
            w.emit(f"call void @{code.run}({memory}, ptr @no_crew)")
        for channel in written:
            w.emit(f"call void @publish({self._header_of(w, channel)})")
        return w.let(f"load i32, ptr {ports[-1]}")

    def _add_function(self, suffix: str, f: CFunction) -> None:
        w, place = FunctionWriter({}), self.memory.functions[f]
        lengths, offsets = (*f.inputs, *self.code[f].outputs), place.inputs + place.outputs
        names = [f"%argument{k}" for k in range(len(lengths))]
        _refuse_null(w, ["%instance", *itertools.compress(names, lengths)])
        copies = [
            (w.offset("%instance", offset), name, DOUBLE * length)
            for offset, name, length in zip(offsets, names, lengths, strict=True)
        ]
        for own, given, size in copies[: len(f.inputs)]:
            w.memcpy(own, given, size)
        result = self._run(w, f)
        for own, given, size in copies[len(f.inputs) :]:
            w.memcpy(given, own, size)
        self._define(
            w, suffix, ", ".join(f"ptr {x}" for x in ["%instance", *names]), f"i32 {result}"
        )

    def _add_names(self, values: NamedValues) -> None:
        names, count = [name.encode() + b"\0" for name in values.sizes], len(values.sizes)
        columns = {
            "offsets": np.cumsum([0, *map(len, names)]),
            "sizes": [*values.sizes.values()],
            "least_sizes": [
                1 if name in values.scalable else n for name, n in values.sizes.items()
            ],
        }
        self.parts.append(_table("names", b"".join(names)))
        self.parts += [_table(k, np.array(x, INDEX).tobytes()) for k, x in columns.items()]

        w = FunctionWriter({})
        _refuse_null(w, ["%name"])
        index = w.let(f"call i32 @find(ptr %name, ptr @names, ptr @offsets, i32 {count})")
        _return_if(w, w.let(f"icmp slt i32 {index}, 0"), f"i32 {ErrorCode.UNKNOWN_NAME}")
        self.parts.append(w.function("internal i32 @index_of(ptr %name)", f"i32 {index}"))

        w = FunctionWriter({})
        self._define(w, "value_size", "ptr %name", f"i32 {self._entry(w, 'sizes', self._index(w))}")

        w = FunctionWriter({})
        _return_if(w, w.let(f"icmp uge i32 %index, {count}"), "ptr null")
        text = w.offset("@names", self._entry(w, "offsets", "%index"))
        self._define(w, "value_name", "i32 %index", f"ptr {text}")

    def _index(self, w: FunctionWriter) -> str:
        index = w.let("call i32 @index_of(ptr %name)")
        _return_if(w, w.let(f"icmp slt i32 {index}, 0"), f"i32 {index}")
        return index

    def _entry(self, w: FunctionWriter, table: str, index: str) -> str:
        return w.let(f"load i32, ptr {w.offset(f'@{table}', index, 'i32')}")

    def _add_access(self, suffix: str, f: CFunction) -> None:
        w, place, is_setter = FunctionWriter({}), self.memory.functions[f], suffix == "set"
        _refuse_null(w, ["%instance", "%values"])
        index = self._index(w)
        differs = [
            w.let(f"icmp ne i32 %count, {self._entry(w, table, index)}")
            for table in ("sizes", "least_sizes" if is_setter else "sizes")
        ]
        _return_if(w, w.let(f"and i1 {differs[0]}, {differs[1]}"), f"i32 {ErrorCode.WRONG_SIZE}")
        size = w.let(f"mul i64 {w.let('zext i32 %count to i64')}, {DOUBLE}")
        w.emit("call void @lock(ptr %instance)")
        for k, number in enumerate((index, "%count")):
            address = w.offset("%instance", place.inputs[0] + DOUBLE * k)
            w.emit(f"store double {w.let(f'sitofp i32 {number} to double')}, ptr {address}")
        if is_setter:
            w.memcpy(w.offset("%instance", place.inputs[1]), "%values", size)
        result = self._run(w, f)
        if not is_setter:
            w.memcpy("%values", w.offset("%instance", place.outputs[0]), size)
        w.emit("call void @unlock(ptr %instance)")
        parameters = "ptr %instance, ptr %name, ptr %values, i32 %count"
        self._define(w, suffix, parameters, f"i32 {result}")
