"""Generate loops for dense Cholesky factorisation and triangular solves too large to unroll.

The factorisation is the gaxpy (left-looking) form (Golub and Van Loan 2013, section 4.2), which
keeps its sums in registers.
"""

from __future__ import annotations

from kinegrad.compiler.cpu.llvm_ir import FunctionWriter, literal, type_of
from kinegrad.compiler.ir.graph import CHOLESKY_ROW_MULTIPLE


def _count_from(w: FunctionWriter, first: str, end: int) -> tuple[str, tuple[str, str, str]]:
    """Begin a loop. Returns its index, and the arguments for `end_loop`."""
    count = w.let(f"sub i32 {end}, {first}")
    label, k = w.begin_loop()
    return w.let(f"add i32 {first}, {k}"), (label, k, count)


def cholesky_function(name: str, dtype: str, size: int, stride: int, lanes: int) -> str:
    """`name(u, a)` for a = u.T @ u, where `a` is square and `u` has rows of `stride` elements.

    Only the lower triangle of `a` is read, and only the upper one of `u` means anything.
    """
    w, per_chunk = FunctionWriter({}), CHOLESKY_ROW_MULTIPLE
    per_vector = per_chunk if lanes == 1 else 1  # columns
    width, align = per_vector * lanes, f"align {dtype[1]}"
    element, vector = type_of(dtype, lanes), type_of(dtype, width)

    def load(kind: str, address: str) -> str:
        return w.let(f"load {kind}, ptr {address}, {align}")

    def splat(x: str) -> str:
        return w.shuffle(x, dtype, 1, [0] * width) if lanes == 1 else x

    def row_of_u(i: str) -> str:
        return w.offset("%u", i, f"[{stride} x {element}]")

    def chunks_from(column: str) -> tuple[str, tuple[str, str, str]]:
        return _count_from(w, w.let(f"udiv i32 {column}, {per_chunk}"), stride // per_chunk)

    def vectors(row: str, chunk: str) -> list[str]:
        start = w.offset(row, chunk, f"[{per_chunk} x {element}]")
        return [w.offset(start, k, vector) for k in range(per_chunk // per_vector)]

    def store(addresses: list[str], values: list[str]) -> None:
        for address, value in zip(addresses, values, strict=True):
            w.emit(f"store {vector} {value}, ptr {address}, {align}")

    def column_of_a(i: str, chunk: str) -> list[str]:
        """A chunk of column `i`. Rows outside the triangle repeat the nearest that is inside."""
        first, column, items = (
            w.let(f"mul i32 {chunk}, {per_chunk}"),
            w.offset("%a", i, element),
            [],
        )
        for k in range(per_chunk):
            row = w.operate("smax", [w.let(f"add i32 {first}, {k}"), i], "i4", 1)
            row = w.operate("smin", [row, str(size - 1)], "i4", 1)
            items.append(load(element, w.offset(column, row, f"[{size} x {element}]")))
        if lanes > 1:
            return items
        joined = "poison"
        for k, item in enumerate(items):
            joined = w.let(f"insertelement {vector} {joined}, {element} {item}, i32 {k}")
        return [joined]

    def subtract_earlier_rows(i: str, chunk: str, starts: list[str]) -> list[str]:
        label, j = w.begin_loop()
        sums = [f"%{w.name()}" for _ in starts]
        for name, start in zip(sums, starts, strict=True):
            w.emit(
                f"{name} = phi {vector} [{start}, %{label}.before], [{name}.next, %{label}.latch]"
            )
        earlier = row_of_u(j)
        factor = splat(load(element, w.offset(earlier, i, element)))
        for name, address in zip(sums, vectors(earlier, chunk), strict=True):
            product = w.operate("mul", [factor, load(vector, address)], dtype, width)
            w.emit(f"{name}.next = fsub contract {vector} {name}, {product}")
        w.end_loop(label, j, i)
        return [f"{name}.next" for name in sums]

    i, rows = _count_from(w, "0", size)
    row = row_of_u(i)
    chunk, chunks = chunks_from(i)
    targets, entries = vectors(row, chunk), column_of_a(i, chunk)
    store(targets, entries)
    done = w.begin_if(w.let(f"icmp ne i32 {i}, 0"))
    store(targets, subtract_earlier_rows(i, chunk, entries))
    w.end_if(done)
    w.end_loop(*chunks)

    pivot, nan = load(element, w.offset(row, i, element)), literal(float("nan"), dtype, lanes)
    positive = w.operate("lt", [literal(0.0, dtype, lanes), pivot], dtype, lanes)
    pivot = w.let(f"select {type_of('b1', lanes)} {positive}, {element} {pivot}, {element} {nan}")
    root = w.operate("sqrt", [pivot], dtype, lanes)
    scale = splat(w.operate("div", [literal(1.0, dtype, lanes), root], dtype, lanes))
    chunk, chunks = chunks_from(i)
    targets = vectors(row, chunk)
    store(targets, [w.operate("mul", [load(vector, x), scale], dtype, width) for x in targets])
    w.end_loop(*chunks)
    w.end_loop(*rows)
    return w.function(f"internal void @{name}(ptr noalias %u, ptr %a)")


def substitution_function(
    name: str, dtype: str, size: int, stride: int, backward: bool, lanes: tuple[int, int]
) -> str:
    """`name(x, u, b)` for u @ x = b if `backward`, and else u.T @ x = b.

    `lanes` gives the values per element of `u` and of `b`. Each row takes the newest entry of `x`
    last, and divides apart from its sum, so that the processor can overlap several rows.
    """
    w, result_lanes = FunctionWriter({}), max(lanes)
    element, of_u = type_of(dtype, result_lanes), type_of(dtype, lanes[0])
    first, sign = (size - 1, -1) if backward else (0, 1)

    def load(address: str, operand_lanes: int) -> str:
        x = w.let(f"load {type_of(dtype, operand_lanes)}, ptr {address}")
        return x if operand_lanes == result_lanes else w.shuffle(x, dtype, 1, [0] * result_lanes)

    def entry(row: str, column: str) -> str:
        return w.offset(w.offset("%u", row, f"[{stride} x {of_u}]"), column, of_u)

    def right_side(j: str) -> str:
        return load(w.offset("%b", j, type_of(dtype, lanes[1])), lanes[1])

    def finish(j: str, total: str) -> None:
        one, diagonal = literal(1.0, dtype, result_lanes), load(entry(j, j), lanes[0])
        inverse = w.operate("div", [one, diagonal], dtype, result_lanes)
        value = w.operate("mul", [total, inverse], dtype, result_lanes)
        w.emit(f"store {element} {value}, ptr {w.offset('%x', j, element)}")

    finish(str(first), right_side(str(first)))
    solved, rows = _count_from(w, "1", size)
    j = w.let(f"sub i32 {first}, {solved}") if backward else solved
    u_start = entry(j, str(first)) if backward else entry("0", j)
    starts = {"sum": right_side(j), "u": u_start, "x": w.offset("%x", first, element)}
    label, _ = loop = w.begin_loop()
    for phi, start in starts.items():
        sources = f"[{start}, %{label}.before], [%{phi}.next, %{label}.latch]"
        w.emit(f"%{phi}.now = phi {element if phi == 'sum' else 'ptr'} {sources}")
    factors = [load("%u.now", lanes[0]), load("%x.now", result_lanes)]
    product = w.operate("mul", factors, dtype, result_lanes)
    w.emit(f"%sum.next = fsub contract {element} %sum.now, {product}")
    w.emit(f"%u.next = getelementptr {of_u}, ptr %u.now, i64 {-1 if backward else stride}")
    w.emit(f"%x.next = getelementptr {element}, ptr %x.now, i64 {sign}")
    w.end_loop(*loop, solved)
    finish(j, "%sum.next")
    w.end_loop(*rows)
    return w.function(f"internal void @{name}(ptr noalias %x, ptr %u, ptr %b)")
