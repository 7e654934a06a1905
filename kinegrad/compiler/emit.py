"""Write a scheduled graph as an LLVM module, with one SIMD lane per row of the batch.

Every function takes the scratch memory, the table of argument and result pointers, and the first
row and the number of rows of the present block.
"""

from __future__ import annotations

from collections.abc import Sequence

from kinegrad.compiler import runtime
from kinegrad.compiler.cholesky import cholesky_function, substitution_function
from kinegrad.compiler.graph import BOOL, INDEX, Graph
from kinegrad.compiler.instructions import Writer, literal, type_of
from kinegrad.compiler.machine import Target
from kinegrad.compiler.matmul import Operand, matmul_function
from kinegrad.compiler.products import views_of
from kinegrad.compiler.schedule import cost, schedule
from kinegrad.compiler.scratch import allocate, stored_dtype
from kinegrad.compiler.steps import Repeat, Segment, Statement, Step, When

_PARAMETERS = "ptr noalias align 64 %scratch, ptr noalias %io, i64 %first, i64 %rows"
_ARGUMENTS = "ptr %scratch, ptr %io, i64 %first, i64 %rows"
_INLINE_STEPS = 60


def emit(g: Graph, arguments: int, results: Sequence[int], lanes: int, target: Target) -> str:
    """A module whose function `handler` is an XLA FFI handler. `results` are buffers."""
    module = _Module(g, arguments, results, lanes, target)
    module.define("prepare", module.schedule.once)
    module.define("block", module.schedule.per_block)
    work = cost(g, module.schedule.per_block)
    handler = runtime.handler(module.scratch.size, lanes, work)
    return "\n".join([*module.declarations, *module.functions, handler])


class _Module:
    def __init__(
        self, g: Graph, arguments: int, results: Sequence[int], lanes: int, target: Target
    ) -> None:
        self.g, self.arguments, self.lanes, self.target = g, arguments, lanes, target
        self.schedule = schedule(g, results, batched=lanes > 1)
        self.scratch = allocate(g, self.schedule, lanes)
        self.declarations: dict[str, None] = {}
        self.functions: list[str] = []
        self.running: list[int] = []  # the tests of the while loops that are being written
        self._segments = 0

    def lanes_of(self, i: int) -> int:
        return self.lanes if i in self.schedule.varying else 1

    def define(self, name: str, statements: Sequence[Statement]) -> None:
        w = Writer(self.declarations)
        if len(statements) == 1 and isinstance(statements[0], Segment):
            _Steps(self, w).run(statements[0].steps)
        else:
            self._statements(w, statements)
        self.functions.append(w.function(f"internal void @{name}({_PARAMETERS})"))

    def _statements(self, w: Writer, statements: Sequence[Statement]) -> None:
        for s in statements:
            if isinstance(s, Repeat):
                self._repeat(w, s)
            elif isinstance(s, When):
                done = self._enter_if(w, s.control, s.wanted)
                self._statements(w, s.body)
                w.do(f"br label %{done}")
                w.start(done)
            elif len(s.steps) <= _INLINE_STEPS:
                _Steps(self, w).run(s.steps)
            else:
                self._segments += 1
                name = f"segment{self._segments}"
                self.define(name, [s])
                w.do(f"call void @{name}({_ARGUMENTS})")

    def _enter_if(self, w: Writer, condition: int, wanted: bool) -> str:
        """Open a block for when some lane has the wanted value. Gives the label that skips it."""
        lanes, body, done = self.lanes_of(condition), w.name(), w.name()
        taken = w.any_lane(_Steps(self, w).value(condition, lanes), lanes, wanted)
        w.do(f"br i1 {taken}, label %{body}, label %{done}")
        w.start(body)
        return done

    def _repeat(self, w: Writer, s: Repeat) -> None:
        if s.count is not None:
            label, counter = w.open_count()
            _Steps(self, w).assign(s.control, counter)
            self._statements(w, s.body)
            w.close_count(label, counter, s.count, self._below_limit(w, s))
            return
        test = w.name()
        w.do(f"br label %{test}")
        w.start(test)
        done = self._enter_if(w, s.control, True)
        self.running.append(s.control)
        self._statements(w, s.body)
        self.running.pop()
        w.do(f"br label %{test}")
        w.start(done)

    def _below_limit(self, w: Writer, s: Repeat) -> str:
        """Whether some lane has work in the next iteration."""
        if s.limit is None:
            return "true"
        lanes, steps = self.lanes_of(s.limit), _Steps(self, w)
        after = w.operate(
            "add", [steps.value(s.control, lanes), literal(1, INDEX, lanes)], INDEX, lanes
        )
        return w.any_lane(
            w.operate("lt", [after, steps.value(s.limit, lanes)], INDEX, lanes), lanes
        )


class _Steps:
    """Straight-line code, which remembers the values that it holds in registers."""

    def __init__(self, module: _Module, w: Writer) -> None:
        self.module, self.g, self.w = module, module.g, w
        self.held: dict[tuple[int, int], str] = {}
        self.places: dict[tuple[int, int], list[str]] = {}

    def run(self, steps: Sequence[Step]) -> None:
        for kind, target, sources, detail in steps:
            if target is None:
                self._export(sources[0], detail)
                continue
            lanes = self.module.lanes_of(target)
            if kind == "store":
                self._store(target, sources, *detail)
            elif kind == "move":
                self.assign(target, self.value(sources[0], lanes))
            elif kind == "blend":
                self.assign(target, self._select(sources[1], target, sources[0], lanes))
            elif kind == "update":
                self._update(target, sources[0], sources[1:], detail)
            elif kind == "compute" and self.g.op[target] == "matmul":
                self._multiply(target)
            elif kind == "compute" and target in self.g.size:
                self._fill(target)
            elif kind == "compute":
                self.assign(target, self._compute(target, lanes))

    def value(self, i: int, lanes: int) -> str:
        g = self.g
        if i in g.value:
            return literal(g.value[i], g.dtype[i], lanes)
        i = g.args[i][1] if g.op[i] == "final" else i
        if (i, lanes) not in self.held:
            if lanes != self.module.lanes_of(i):
                found = self.w.shuffle(self.value(i, 1), g.dtype[i], 1, [0] * lanes)
            elif g.is_fixed_load(i):
                found = self._load(i, lanes)
            else:
                found = self.w.let(f"load {type_of(g.dtype[i], lanes)}, ptr {self._address(i)}")
            self.held[i, lanes] = found
        return self.held[i, lanes]

    def assign(self, i: int, value: str) -> None:
        lanes = self.module.lanes_of(i)
        self.held[i, lanes] = value
        if i in self.module.scratch.offsets:
            self.w.do(f"store {type_of(self.g.dtype[i], lanes)} {value}, ptr {self._address(i)}")

    def _pointer(self, position: int) -> str:
        if (~position, 0) not in self.held:
            entry = self.w.offset("%io", position, "ptr")
            self.held[~position, 0] = self.w.let(f"load ptr, ptr {entry}")
        return self.held[~position, 0]

    def _address(self, i: int) -> str:
        g = self.g
        if g.op[i] == "operand":
            return self._pointer(g.attr[i])
        if g.op[i] == "table":
            if (i, 0) not in self.held:
                self.module.declarations[runtime.table(f"table{i}", g.attr[i], g.dtype[i])] = None
            return self.held.setdefault((i, 0), f"@table{i}")
        return self.w.offset("%scratch", self.module.scratch.offsets[i])

    def _element_type(self, buffer: int) -> str:
        return type_of(stored_dtype(self.g.dtype[buffer]), self.module.lanes_of(buffer))

    def _select(self, condition: int, yes: int, no: int, lanes: int) -> str:
        kind, width = type_of(self.g.dtype[yes], lanes), self.module.lanes_of(condition)
        if width == 1 and condition in self.module.running:
            return self.value(yes, lanes)
        test = f"{type_of(BOOL, width)} {self.value(condition, width)}"
        a, b = self.value(yes, lanes), self.value(no, lanes)
        return self.w.let(f"select {test}, {kind} {a}, {kind} {b}")

    def _update(self, i: int, new: int, conditions: Sequence[int], wanted: Sequence[bool]) -> None:
        lanes = self.module.lanes_of(i)
        kind, value = type_of(self.g.dtype[i], lanes), self.value(new, lanes)
        for condition, flag in zip(conditions, wanted, strict=True):
            yes, no = (value, self.value(i, lanes))[:: 1 if flag else -1]
            test = f"{type_of(BOOL, lanes)} {self.value(condition, lanes)}"
            value = self.w.let(f"select {test}, {kind} {yes}, {kind} {no}")
        self.assign(i, value)

    def _compute(self, i: int, lanes: int) -> str:
        g, w, op = self.g, self.w, self.g.op[i]
        if op == "load":
            return self._load(i, lanes)
        if op == "select":
            return self._select(g.args[i][0], g.args[i][1], g.args[i][2], lanes)
        args, dtype = [self.value(a, lanes) for a in g.args[i]], g.dtype[g.args[i][0]]
        if op == "copy":
            return args[0]
        if op == "convert":
            return w.convert(args[0], dtype, g.dtype[i], lanes)
        if op == "bitcast":
            before, after = type_of(dtype, lanes), type_of(g.dtype[i], lanes)
            return w.let(f"bitcast {before} {args[0]} to {after}")
        if op == "call":
            return w.library_call(g.attr[i], args, dtype, lanes)
        if op == "wrap":
            return w.wrap(args[0], g.attr[i], dtype, lanes)
        return w.operate(op, args, dtype, lanes)

    def _load(self, i: int, lanes: int) -> str:
        g, w = self.g, self.w
        (buffer, index), stored = g.args[i], stored_dtype(g.dtype[i])
        element, kind = self._element_type(buffer), type_of(stored, lanes)
        if self.module.lanes_of(index) == 1:
            value = w.let(f"load {kind}, ptr {self._element(buffer, index, g.attr[i])}")
            return w.convert(value, stored, g.dtype[i], lanes)
        # One load for each lane. The gather instructions of x86 take about three times as long.
        value, scalar = "poison", type_of(stored)
        for lane, place in enumerate(self._lane_places(buffer, index, lanes)):
            item = w.let(f"load {scalar}, ptr {w.offset(place, g.attr[i], element)}")
            value = w.let(f"insertelement {kind} {value}, {scalar} {item}, i32 {lane}")
        return w.convert(value, stored, g.dtype[i], lanes)

    def _element(self, buffer: int, index: int, offset: int) -> str:
        """Where the element at `index + offset` lies, for an index that all lanes share."""
        start, element = self._address(buffer), self._element_type(buffer)
        start = start if index in self.g.value else self._anywhere(start, index, element)
        return self.w.offset(start, offset, element)

    def _lane_places(self, buffer: int, index: int, lanes: int) -> list[str]:
        """Where each lane's element at `index` lies."""
        if (buffer, index) not in self.places:
            w, indices, places = self.w, self.value(index, lanes), []
            own = self.module.lanes_of(buffer) > 1
            for lane in range(lanes):
                start = w.offset(
                    self._address(buffer), lane * own, type_of(stored_dtype(self.g.dtype[buffer]))
                )
                step = w.let(f"extractelement {type_of(INDEX, lanes)} {indices}, i32 {lane}")
                places.append(
                    w.let(f"getelementptr {self._element_type(buffer)}, ptr {start}, i32 {step}")
                )
            self.places[buffer, index] = places
        return self.places[buffer, index]

    def _anywhere(self, start: str, index: int, element: str) -> str:
        """A step that may leave the buffer, before a fixed offset brings it back."""
        return self.w.let(f"getelementptr {element}, ptr {start}, i32 {self.value(index, 1)}")

    def _store(self, buffer: int, sources: Sequence[int], offset: int, stride: int) -> None:
        g, w, element, item = self.g, self.w, self._element_type(buffer), sources[0]
        place = self._address(buffer)
        if len(sources) > 1:
            place = self._anywhere(place, sources[1], f"[{stride} x {element}]")
        place, lanes = w.offset(place, offset, element), self.module.lanes_of(buffer)
        stored = stored_dtype(g.dtype[buffer])
        if item in g.size:
            size = g.size[item] * int(stored[1]) * lanes
            source = self._address(item)
            w.do(f"call void @llvm.memcpy.p0.p0.i64(ptr {place}, ptr {source}, i64 {size}, i1 0)")
        else:
            value = w.convert(self.value(item, lanes), g.dtype[item], stored, lanes)
            # Volatile, or LLVM spends quadratic time on merging and reordering a run of stores.
            w.do(f"store volatile {element} {value}, ptr {place}")

    def _fill(self, buffer: int) -> None:
        g, module = self.g, self.module
        if g.op[buffer] == "rows":
            self._move_rows("gather", buffer, g.attr[buffer])
            return
        dtype, sizes = g.dtype[buffer], g.attr[buffer]
        lanes = [*map(module.lanes_of, g.args[buffer])]
        name = ".".join(map(str, [g.op[buffer], dtype, *sizes, *lanes]))
        if g.op[buffer] == "cholesky":
            text = cholesky_function(name, dtype, sizes[0], sizes[1], lanes[0])
        else:
            text = substitution_function(
                name, dtype, sizes[0], sizes[1], sizes[2], (lanes[0], lanes[1])
            )
        module.declarations[text] = None
        places = ", ".join(f"ptr {self._address(i)}" for i in (buffer, *g.args[buffer]))
        self.w.do(f"call void @{name}({places})")

    def _multiply(self, product: int) -> None:
        g, module = self.g, self.module
        dtype, sizes, views = g.dtype[product], g.attr[product][0], views_of(g, product)
        given = [Operand(module.lanes_of(x.buffer), x.row, x.column) for x in views]
        name = ".".join(map(str, ["matmul", dtype, *sizes, *(n for x in given for n in x)]))
        text = matmul_function(name, dtype, sizes, given, module.target)
        module.declarations[text] = None
        places = [self._address(product), *(self._element(*x[:3]) for x in views)]
        self.w.do(f"call void @{name}({', '.join(f'ptr {place}' for place in places)})")

    def _export(self, buffer: int, position: int) -> None:
        how = "scatter" if self.module.lanes_of(buffer) > 1 else "repeat"
        self._move_rows(how, buffer, self.module.arguments + position)

    def _move_rows(self, how: str, buffer: int, position: int) -> None:
        width = int(stored_dtype(self.g.dtype[buffer])[1])
        name = runtime.mover_name(how, width, self.module.lanes_of(buffer))
        self.module.declarations[f"declare void @{name}(ptr, ptr, i64, i64, i64)"] = None
        places = f"ptr {self._address(buffer)}, ptr {self._pointer(position)}"
        self.w.do(f"call void @{name}({places}, i64 {self.g.size[buffer]}, i64 %first, i64 %rows)")
