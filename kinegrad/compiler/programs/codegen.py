"""Write a program as LLVM modules: its routines, and one function that calls them and the kernels.

That function is `run(ptr io, ptr arena, ptr crew)`. It knows nothing of XLA, allocates nothing and
has no global state. `io` points to the data of each argument and result, and `cpu/threads.ll`
defines a crew. The arena is aligned to 64 bytes, and holds in this order:

    the bases: pointers to the arena, the constants, and each argument and result
    the table of pointers for the kernel that is running
    the buffers
    scratch memory for each thread
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from kinegrad.compiler.cpu import runtime
from kinegrad.compiler.cpu.builds import Build
from kinegrad.compiler.cpu.llvm_ir import FunctionWriter
from kinegrad.compiler.cpu.segments import declaration
from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.ir.graph import INDEX
from kinegrad.compiler.passes.allocation import ALIGNMENT
from kinegrad.compiler.programs import routines
from kinegrad.compiler.programs.arena import ArenaLayout
from kinegrad.compiler.programs.builder import MAX_BYTES
from kinegrad.compiler.programs.routines import Routine
from kinegrad.compiler.programs.steps import (
    BranchStep,
    LaunchStep,
    LoopStep,
    MapStep,
    Step,
    all_steps,
)
from kinegrad.compiler.programs.views import ArrayView, Buffer

_ARENA, _CONSTANTS, _FIRST_PORT = range(3)  # among the bases
_POINTER = 8  # bytes
_ROUTINES_PER_MODULE = 50  # so that several cores can compile them
_LAUNCH = f"declare void @kinegrad_launch({', '.join(['ptr'] * 5 + ['i64'] * 5)})"


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class ProgramGenerator:
    """Adds the routines to `build` at once, so that LLVM is busy while kernels are generated."""

    def __init__(
        self, steps: Sequence[Step], layout: ArenaLayout, ports: int, build: Build
    ) -> None:
        self.steps, self.layout, self.ports, self.build = steps, layout, ports, build
        self.launches = [step for step in all_steps(steps) if isinstance(step, LaunchStep)]
        longest = max((len(x.operands) + len(x.results) for x in self.launches), default=0)
        self.table_start = _aligned(_POINTER * (_FIRST_PORT + ports))
        self.buffers_start = self.table_start + _aligned(_POINTER * longest)
        self.scratch_start = self.buffers_start + layout.size
        if self.scratch_start > MAX_BYTES:
            raise NotCompilableError(f"its arrays take more than {MAX_BYTES:,} bytes")
        self.constants, self._constant_offsets = bytearray(), dict[Buffer, int]()
        self.helpers = 0  # the most threads that a launch can use besides its caller's
        self.descriptors: list[int] = []
        self.routines: dict[Routine, str] = {}
        self.calls = {
            step: self._call_of(step)
            for step in all_steps(steps)
            if isinstance(step, MapStep) and not layout.is_needless(step)
        }
        named = [*self.routines.items()]
        for start in range(0, len(named), _ROUTINES_PER_MODULE):
            part = dict(named[start : start + _ROUTINES_PER_MODULE])
            build.add(_routines_module(part), [*part.values()])

    def _locate(self, x: ArrayView) -> tuple[int, int]:
        """The base and the offset [bytes] of a view's first element."""
        home, offset = self.layout.home(x.buffer), x.offset * x.buffer.width
        if home.port is not None:
            return _FIRST_PORT + home.port, offset
        if home.contents is None:
            return _ARENA, self.buffers_start + self.layout.offsets[home] + offset
        if home not in self._constant_offsets:
            self._constant_offsets[home] = len(self.constants)
            self.constants += home.contents + bytes(-len(home.contents) % _POINTER)
            if len(self.constants) > MAX_BYTES:
                raise NotCompilableError(f"its constants take more than {MAX_BYTES:,} bytes")
        return _CONSTANTS, self._constant_offsets[home] + offset

    def _descriptor(self, fields: Sequence[int]) -> str:
        start = len(self.descriptors)
        self.descriptors += fields
        return f"ptr getelementptr (i32, ptr @descriptors, i64 {start})"

    def _call_of(self, step: MapStep) -> str:
        routine, fields = routines.describe(step, self._locate)
        name = self.routines.setdefault(routine, self.build.symbol(f"routine{len(self.routines)}"))
        return f"call void @{name}(ptr %arena, {self._descriptor(fields)})"

    def finish(self, kernels: Mapping[LaunchStep, Build]) -> None:
        """Add the last module, which has `run`."""
        self.build.callees = [*dict.fromkeys(kernels.values())]
        self.build.scratch_bytes = max((x.scratch_bytes for x in kernels.values()), default=0)
        w = FunctionWriter({f"declare void @{x}(ptr, ptr)": None for x in self.routines.values()})
        w.emit("store ptr %arena, ptr %arena")
        w.emit(f"store ptr @constants, ptr {w.offset('%arena', _CONSTANTS, 'ptr')}")
        w.memcpy(w.offset("%arena", _FIRST_PORT, "ptr"), "%io", _POINTER * self.ports)
        w.emit(f"%table = getelementptr i8, ptr %arena, i64 {self.table_start}")
        w.emit(f"%scratch = getelementptr i8, ptr %arena, i64 {self.scratch_start}")
        self._write(w, self.steps, kernels)

        run = self.build.symbol("run")
        self.helpers = max((_sharing(*item)[2] for item in kernels.items()), default=0)
        sizes = self.scratch_start, self.build.scratch_bytes, self.helpers
        padded = bytes(self.constants) + bytes(ALIGNMENT)
        text = [
            *w.declarations,
            runtime.table("constants", padded, INDEX),
            runtime.table("descriptors", np.array(self.descriptors, INDEX).tobytes(), INDEX),
            _table_filler(),
            # It holds little but calls, which LLVM's quick instruction selector does as well.
            w.function(f"void @{run}(ptr %io, ptr %arena, ptr %crew) optnone"),
            runtime.FOOTER if self.build.target.library else runtime.program_handler(run, *sizes),
        ]
        self.build.add("\n".join(text), self.build.entry_points(run))

    def _write(
        self, w: FunctionWriter, steps: Sequence[Step], kernels: Mapping[LaunchStep, Build]
    ) -> None:
        for step in steps:
            if isinstance(step, MapStep) and step in self.calls:
                w.emit(self.calls[step])
            elif isinstance(step, LaunchStep):
                self._launch(w, step, kernels[step])
            elif isinstance(step, LoopStep):
                w.end_if(head := w.name())
                self._write(w, step.blocks[0], kernels)
                done = w.begin_if(w.let(f"icmp ne i32 {self._load(w, step.control)}, 0"))
                self._write(w, step.blocks[1], kernels)
                w.emit(f"br label %{head}")
                w.start(done)
            elif isinstance(step, BranchStep):
                labels, done = [w.name() for _ in step.blocks], w.name()
                index = self._load(w, step.control)
                for k, label in enumerate(
                    labels[:-1]
                ):  # a `switch` would need a table of addresses
                    other, is_chosen = w.name(), w.let(f"icmp eq i32 {index}, {k}")
                    w.emit(f"br i1 {is_chosen}, label %{label}, label %{other}")
                    w.start(other)
                w.emit(f"br label %{labels[-1]}")
                for label, block in zip(labels, step.blocks, strict=True):
                    w.start(label)
                    self._write(w, block, kernels)
                    w.emit(f"br label %{done}")
                w.start(done)

    def _load(self, w: FunctionWriter, x: ArrayView) -> str:
        base, offset = self._locate(x)
        start = w.let(f"load ptr, ptr {w.offset('%arena', base, 'ptr')}")
        return w.let(f"load i32, ptr {w.offset(start, offset)}")

    def _launch(self, w: FunctionWriter, step: LaunchStep, kernel: Build) -> None:
        places = [self._locate(x) for x in (*step.operands, *step.results)]
        descriptor = self._descriptor([field for place in places for field in place])
        w.emit(f"call void @fill_table(ptr %arena, {descriptor}, ptr %table, i32 {len(places)})")
        w.declarations |= dict.fromkeys([_LAUNCH, *map(declaration, kernel.functions)])
        rows, grain, helpers = _sharing(step, kernel)
        pointers = ["%crew", *(f"@{name}" for name in kernel.functions), "%table", "%scratch"]
        numbers = self.build.scratch_bytes, rows, step.lanes, grain, helpers
        args = [*(f"ptr {x}" for x in pointers), *(f"i64 {x}" for x in numbers)]
        w.emit(f"call void @kinegrad_launch({', '.join(args)})")


def _routines_module(names: Mapping[Routine, str]) -> str:
    declarations, functions = dict[str, None](), []
    for routine, name in names.items():
        w = routines.routine_body(routine)
        declarations |= w.declarations
        functions.append(w.function(f"void @{name}(ptr %arena, ptr noalias %descriptor)"))
    return "\n".join([*declarations, *functions, runtime.FOOTER])


def _sharing(step: LaunchStep, kernel: Build) -> tuple[int, int, int]:
    """A launch's rows, those that a thread claims at once, and the helpers worth waking."""
    rows = step.layout.grid[0] if step.layout.grid else 1
    grain, share = runtime.rows_worth(step.lanes, kernel.cost)
    return rows, grain, max((rows + step.lanes - 1) // share - 1, 0)


def _table_filler() -> str:
    """A function that turns pairs of a base and an offset into pointers."""
    w = FunctionWriter({})
    label, k = w.begin_loop()
    pair = w.offset("%descriptor", k, "[2 x i32]")
    base, offset = (w.let(f"load i32, ptr {w.offset(pair, j, 'i32')}") for j in (0, 1))
    address = w.offset(w.let(f"load ptr, ptr {w.offset('%arena', base, 'ptr')}"), offset)
    w.emit(f"store ptr {address}, ptr {w.offset('%table', k, 'ptr')}")
    w.end_loop(label, k, "%count")
    return w.function(
        "internal void @fill_table(ptr %arena, ptr %descriptor, ptr %table, i32 %count)"
    )
