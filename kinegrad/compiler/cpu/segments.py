"""Code generation for straight-line code: arithmetic, and calls to other generated functions."""

from __future__ import annotations

from collections.abc import Sequence

from kinegrad.compiler.cpu import machine
from kinegrad.compiler.cpu.cholesky import cholesky_function, substitution_function
from kinegrad.compiler.cpu.llvm_ir import FunctionWriter, binary_prefix, type_of
from kinegrad.compiler.cpu.matmul import MatmulOperand, matmul_function
from kinegrad.compiler.cpu.memory import MemoryAccess
from kinegrad.compiler.ir.graph import BOOL, Graph
from kinegrad.compiler.ir.products import views_of
from kinegrad.compiler.ir.statements import Instruction, Opcode
from kinegrad.compiler.passes.allocation import ALIGNMENT


def declaration(name: str) -> str:
    return f"declare void @{name}(ptr, ptr, i64, i64)"


def table_bytes(g: Graph, frame: int) -> int:
    """A frame begins with the callee's table of pointers, and goes on with its scratch memory."""
    call = g.attr[frame][0]
    return -(-8 * (len(call.buffers) + len(call.row.outputs)) // ALIGNMENT) * ALIGNMENT


def compute(w: FunctionWriter, g: Graph, i: int, args: Sequence[str], lanes: int) -> str:
    """Write the arithmetic of node `i`, given the registers of its arguments."""
    op, dtype = g.op[i], g.dtype[g.args[i][0]]
    if op == "copy":
        return args[0]
    if op == "select":
        mask, kind = type_of(BOOL, lanes), type_of(g.dtype[i], lanes)
        return w.let(f"select {mask} {args[0]}, {kind} {args[1]}, {kind} {args[2]}")
    if op == "convert":
        return w.convert(args[0], dtype, g.dtype[i], lanes)
    if op == "bitcast":
        return w.let(f"bitcast {type_of(dtype, lanes)} {args[0]} to {type_of(g.dtype[i], lanes)}")
    if op == "call":
        # If the C library lacks the function, raise now, while XLA can still take over.
        machine.address_of(g.attr[i] + "f" * (dtype == "f4"))
        return w.library_call(g.attr[i], args, dtype, lanes)
    if op == "wrap":
        return w.wrap(args[0], g.attr[i], dtype, lanes)
    return w.operate(op, args, dtype, lanes)


class SegmentGenerator(MemoryAccess):
    """Generates the instructions of one segment."""

    def generate(self, instructions: Sequence[Instruction]) -> None:
        g, varying, width = self.g, self.kernel.schedule.varying, self.kernel.lanes
        for opcode, target, sources, immediate in instructions:
            if target is None:
                self._export(sources[0], immediate)
                continue
            lanes = width if target in varying else 1
            if (
                opcode is Opcode.COMPUTE
                and len(sources) == 2
                and (prefix := binary_prefix(g.op[target], g.dtype[sources[0]], lanes))
            ):  # most instructions are of this kind
                a = self.registers.get((sources[0], lanes)) or self.value(sources[0], lanes)
                b = self.registers.get((sources[1], lanes)) or self.value(sources[1], lanes)
                self.registers[target, lanes] = name = f"%n{target}"
                self.w.lines.append(f"{name} = {prefix} {a}, {b}")
                if target in self.kernel.scratch.offsets:
                    self.assign(target, name)
            elif opcode is Opcode.STORE:
                self._store(target, sources, *immediate)
            elif opcode in (Opcode.MOVE, Opcode.BLEND) and target in self.g.size:
                where = (sources[1], immediate) if opcode is Opcode.BLEND else None
                self._copy(target, sources[0], where)
            elif opcode is Opcode.MOVE:
                self.assign(target, self.value(sources[0], lanes))
            elif opcode is Opcode.BLEND:
                self._update(target, sources[0], sources[1:], [immediate])
            elif opcode is Opcode.UPDATE:
                self._update(target, sources[0], sources[1:], immediate)
            elif opcode is Opcode.COMPUTE and target in self.g.size:
                self._compute_buffer(target)
            elif opcode is Opcode.COMPUTE:
                self.assign(target, self._compute(target, lanes))

    def _select(self, condition: int, yes: int, no: int, lanes: int) -> str:
        kind, width = type_of(self.g.dtype[yes], lanes), self.kernel.lanes_of(condition)
        if width == 1 and condition in self.kernel.loop_conditions:
            return self.value(yes, lanes)  # a uniform loop condition is true inside its loop
        test = f"{type_of(BOOL, width)} {self.value(condition, width)}"
        a, b = self.value(yes, lanes), self.value(no, lanes)
        return self.w.let(f"select {test}, {kind} {a}, {kind} {b}")

    def _update(
        self, i: int, new: int, conditions: Sequence[int], polarities: Sequence[bool]
    ) -> None:
        lanes = self.kernel.lanes_of(i)
        kind, value = type_of(self.g.dtype[i], lanes), self.value(new, lanes)
        for condition, polarity in zip(conditions, polarities, strict=True):
            yes, no = (value, self.value(i, lanes))[:: 1 if polarity else -1]
            test = f"{type_of(BOOL, lanes)} {self.value(condition, lanes)}"
            value = self.w.let(f"select {test}, {kind} {yes}, {kind} {no}")
        self.assign(i, value)

    def _compute(self, i: int, lanes: int) -> str:
        g, w, op = self.g, self.w, self.g.op[i]
        if op == "load":
            return self._load(i, lanes)
        if op == "wanted":
            return w.let(f"icmp ne ptr {self._pointer(self.kernel.arguments + g.attr[i])}, null")
        if op == "select":
            return self._select(g.args[i][0], g.args[i][1], g.args[i][2], lanes)
        return compute(w, g, i, [self.value(a, lanes) for a in g.args[i]], lanes)

    def _compute_buffer(self, buffer: int) -> None:
        match self.g.op[buffer]:
            case "update":
                self._write_window(buffer)
            case "frame" | "invoke":
                self._call(buffer)
            case "copy":
                self._copy(buffer, self.g.args[buffer][0])
            case "rows":
                self._move_rows("gather", buffer, self.g.attr[buffer])
            case "matmul":
                self._matmul(buffer)
            case _:
                self._factor_or_solve(buffer)

    def _factor_or_solve(self, buffer: int) -> None:
        g, kernel = self.g, self.kernel
        dtype, sizes = g.dtype[buffer], g.attr[buffer]
        lanes = [*map(kernel.lanes_of, g.args[buffer])]
        name = ".".join(map(str, [g.op[buffer], dtype, *sizes, *lanes]))
        if g.op[buffer] == "cholesky":
            text = cholesky_function(name, dtype, sizes[0], sizes[1], lanes[0])
        else:
            text = substitution_function(
                name, dtype, sizes[0], sizes[1], sizes[2], (lanes[0], lanes[1])
            )
        self.w.declarations[text] = None
        addresses = ", ".join(f"ptr {self._address(i)}" for i in (buffer, *g.args[buffer]))
        self.w.emit(f"call void @{name}({addresses})")

    def _call(self, node: int) -> None:
        """Fill in the frame's table of pointers, and call one of the callee's two functions."""
        g, w, (call, offsets, *_) = self.g, self.w, self.g.attr[node]
        is_frame = g.op[node] == "frame"
        frame, *buffers = (node, *g.args[node]) if is_frame else g.args[node]
        pointers = {
            k: w.offset(self._address(buffer), offsets[k], self._element_type(buffer))
            for k, buffer in enumerate(buffers)
            if is_frame or k >= call.invariant
        }
        if not is_frame:
            used = self.kernel.schedule.calls[node]
            results = (
                self._word_address(node, k) if k in used else "null" for k in g.attr[node][2]
            )
            pointers |= dict(enumerate(results, len(buffers)))
        table = self._address(frame)
        for k, pointer in pointers.items():
            w.emit(f"store volatile ptr {pointer}, ptr {w.offset(table, k, 'ptr')}")
        name = self.kernel.callees[frame].symbol("prepare" if is_frame else "block")
        w.declarations[declaration(name)] = None
        scratch = w.offset(table, table_bytes(g, frame))
        w.emit(f"call void @{name}(ptr {scratch}, ptr {table}, i64 0, i64 0)")

    def _matmul(self, product: int) -> None:
        g, kernel = self.g, self.kernel
        dtype, sizes, views = g.dtype[product], g.attr[product][0], views_of(g, product)
        operands = [
            MatmulOperand(kernel.lanes_of(view.buffer), view.row_stride, view.column_stride)
            for view in views
        ]
        name = ".".join(map(str, ["matmul", dtype, *sizes, *(n for x in operands for n in x)]))
        text = matmul_function(name, dtype, sizes, operands, kernel.target)
        self.w.declarations[text] = None
        addresses = [self._address(product), *(self._element_address(*view[:3]) for view in views)]
        self.w.emit(f"call void @{name}({', '.join(f'ptr {address}' for address in addresses)})")

    def _export(self, buffer: int, position: int) -> None:
        if self.kernel.is_callee:  # its caller passes null for a result that it does not use
            address = self._pointer(self.kernel.arguments + position)
            done = self.w.begin_if(self.w.let(f"icmp ne ptr {address}, null"))
            SegmentGenerator(self.kernel, self.w)._copy_to(address, self.kernel.lanes, buffer)
            self.w.end_if(done)
            return
        direction = "scatter" if self.kernel.lanes_of(buffer) > 1 else "repeat"
        self._move_rows(direction, buffer, self.kernel.arguments + position)
