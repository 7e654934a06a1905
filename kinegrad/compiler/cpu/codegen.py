"""Code generation: write a scheduled graph as LLVM modules, with one SIMD lane per row.

Every function takes the scratch memory, the table of argument and result pointers, and the first
row and the number of rows of the present block.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from kinegrad.compiler import cache
from kinegrad.compiler.cpu import builds, runtime
from kinegrad.compiler.cpu.builds import Build
from kinegrad.compiler.cpu.llvm_ir import FunctionWriter, literal
from kinegrad.compiler.cpu.memory import KernelContext
from kinegrad.compiler.cpu.segments import SegmentGenerator, declaration, table_bytes
from kinegrad.compiler.ir.graph import INDEX, Graph
from kinegrad.compiler.ir.statements import (
    IfStatement,
    LoopStatement,
    Segment,
    Statement,
    all_instructions,
)
from kinegrad.compiler.passes.allocation import allocate
from kinegrad.compiler.passes.scheduling import estimate_cost, schedule
from kinegrad.compiler.rules.shared_calls import SharedCall

_PARAMETERS = "ptr noalias align 64 %scratch, ptr noalias %io, i64 %first, i64 %rows"
_ARGUMENTS = "ptr %scratch, ptr %io, i64 %first, i64 %rows"
_MAX_INLINE_LENGTH = 60  # a longer segment becomes a function of its own
_MAX_INLINE_BODY = 600  # and so does a loop or a branch with more instructions
_PART_LINES = 12_000  # of a module that is assembled while the next is generated


def generate_module(
    g: Graph, arguments: int, results: Sequence[int], lanes: int, build: Build
) -> str:
    """A module whose function `handler` is for XLA, except in a library. `results` are buffers.

    Most of a long kernel goes into other modules, which are added to `build` on the way.
    """
    module = _ModuleGenerator(g, arguments, results, lanes, build, is_callee=False)
    prepare, block = build.functions
    if build.target.library:
        return module.finish(prepare, block, runtime.FOOTER)
    handler = runtime.kernel_handler(prepare, block, build.scratch_bytes, lanes, build.cost)
    return module.finish(prepare, block, handler)


def _generate_callee(call: SharedCall, varying: Sequence[bool], lanes: int, build: Build) -> None:
    g, results = call.callee(varying)
    module = _ModuleGenerator(g, len(varying), results, lanes, build, is_callee=True)
    prepare, block = build.functions
    build.add(module.finish(prepare, block, runtime.FOOTER), [prepare, block])


def _obtain_callee(g: Graph, invoke: int, varying: set[int], lanes: int, caller: Build) -> Build:
    """Find or generate the code that this node calls, and give its frame the size that needs."""
    (frame, *buffers), call = g.args[invoke], g.attr[invoke][0]
    flags, width = [i in varying for i in buffers], lanes if invoke in varying else 1
    generate = functools.partial(_generate_callee, call, flags, width)
    callee = builds.obtain(cache.name(call, flags, width, caller.target), caller.target, generate)
    word_bytes = 4 * (lanes if frame in varying else 1)
    g.size[frame] = (table_bytes(g, frame) + callee.scratch_bytes) // word_bytes
    caller.callees.append(callee)
    return callee


class _Module:
    """The text of the functions that are assembled together."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.functions: dict[str, str] = {}
        self.lines = 0

    def add(self, name: str, w: FunctionWriter) -> None:
        self.functions[name] = w.function(f"dso_local void @{name}({_PARAMETERS})")
        self.declarations |= w.declarations
        self.lines += len(w.lines)

    def text(self, last_lines: str) -> str:
        defined = set(map(declaration, self.functions))
        declarations = [text for text in self.declarations if text not in defined]
        return "\n".join([*declarations, *self.functions.values(), last_lines])


class _ModuleGenerator:
    """Generates functions and their control flow."""

    def __init__(
        self,
        g: Graph,
        arguments: int,
        results: Sequence[int],
        lanes: int,
        build: Build,
        is_callee: bool,
    ) -> None:
        self.build, scheduled = build, schedule(g, results, batched=lanes > 1 or is_callee)
        callees = {
            i: _obtain_callee(g, i, scheduled.varying, lanes, build) for i in scheduled.calls
        }
        scratch = allocate(g, scheduled, lanes)
        build.scratch_bytes = scratch.size
        build.cost = estimate_cost(g, scheduled.per_block, {i: x.cost for i, x in callees.items()})
        by_frame = {g.args[i][0]: callee for i, callee in callees.items()}
        self.kernel = KernelContext(
            g, scheduled, scratch, lanes, arguments, build.target, is_callee, by_frame
        )
        self._main, self._part = _Module(), _Module()
        self._function_count = 0

    def finish(self, prepare: str, block: str, last_lines: str) -> str:
        """Generate all the code, and give the last module, which has these two functions."""
        for name, statements in zip((prepare, block), self.kernel.schedule[:2], strict=True):
            w = FunctionWriter({})
            self._statements(w, statements)
            self._main.add(name, w)
        self._hand_over_part()
        return self._main.text(last_lines)

    def _hand_over_part(self) -> None:
        if self._part.functions:
            self.build.add(self._part.text(runtime.FOOTER), [*self._part.functions])
            self._part = _Module()

    def _outline(self, caller: FunctionWriter, s: Statement) -> None:
        """Make a statement a function of its own. Values reach it through scratch memory."""
        w = FunctionWriter({})
        self._statement(w, s)
        self._function_count += 1
        name = self.build.symbol(f"segment{self._function_count}")
        # A large table is written once, so all that reads it stays in the last module.
        if w.is_pinned or self._main.lines + len(w.lines) < _PART_LINES // 4:
            self._main.add(name, w)
            caller.is_pinned = True
        else:
            self._part.add(name, w)
            caller.declarations[declaration(name)] = None
            if self._part.lines > _PART_LINES:
                self._hand_over_part()
        caller.emit(f"call void @{name}({_ARGUMENTS})")

    def _statements(self, w: FunctionWriter, statements: Sequence[Statement]) -> None:
        for s in statements:
            if isinstance(s, Segment):
                is_long = len(s.instructions) > _MAX_INLINE_LENGTH
            else:
                is_long = len(all_instructions(s.body)) > _MAX_INLINE_BODY
            (self._outline if is_long else self._statement)(w, s)

    def _statement(self, w: FunctionWriter, s: Statement) -> None:
        if isinstance(s, LoopStatement):
            self._loop(w, s)
        elif isinstance(s, IfStatement):
            done = self._enter_if(w, s.control, s.polarity)
            self._statements(w, s.body)
            w.end_if(done)
        else:
            SegmentGenerator(self.kernel, w).generate(s.instructions)

    def _enter_if(self, w: FunctionWriter, condition: int, polarity: bool) -> str:
        """Begin code that runs if `condition == polarity` in some lane. Returns the exit label."""
        lanes = self.kernel.lanes_of(condition)
        mask = SegmentGenerator(self.kernel, w).value(condition, lanes)
        return w.begin_if(w.any_lane(mask, lanes, polarity))

    def _loop(self, w: FunctionWriter, s: LoopStatement) -> None:
        if s.count is not None:
            label, counter = w.begin_loop()
            SegmentGenerator(self.kernel, w).assign(s.control, counter)
            self._statements(w, s.body)
            w.end_loop(label, counter, s.count, self._below_limit(w, s))
            return
        test = w.name()
        w.emit(f"br label %{test}")
        w.start(test)
        done = self._enter_if(w, s.control, True)
        self.kernel.loop_conditions.append(s.control)
        self._statements(w, s.body)
        self.kernel.loop_conditions.pop()
        w.emit(f"br label %{test}")
        w.start(done)

    def _below_limit(self, w: FunctionWriter, s: LoopStatement) -> str:
        """Whether some lane has work in the next iteration."""
        if s.limit is None:
            return "true"
        lanes, generator = self.kernel.lanes_of(s.limit), SegmentGenerator(self.kernel, w)
        next_index = w.operate(
            "add", [generator.value(s.control, lanes), literal(1, INDEX, lanes)], INDEX, lanes
        )
        return w.any_lane(
            w.operate("lt", [next_index, generator.value(s.limit, lanes)], INDEX, lanes), lanes
        )
