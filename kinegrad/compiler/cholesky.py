"""Cholesky's factorisation and substitutions as loops, for dense matrices too large to unroll."""

from __future__ import annotations

from kinegrad.compiler.instructions import Writer, literal, type_of

ROW_MULTIPLE = 8  # elements. Rows are padded to this, so that one lane can use SIMD as well.


def _count_from(w: Writer, first: str, end: int) -> tuple[str, tuple[str, str, str]]:
    """Open a loop. Gives its index, and the arguments that close it."""
    count = w.let(f"sub i32 {end}, {first}")
    label, k = w.open_count()
    return w.let(f"add i32 {first}, {k}"), (label, k, count)


def cholesky_function(name: str, dtype: str, size: int, stride: int, lanes: int) -> str:
    """`name(u, a)` for a = u.T @ u, where each has `size` rows of `stride` elements.

    Only what lies on and above the diagonal is read from `a`, or means anything in `u`.
    """
    w, per_chunk = Writer({}), ROW_MULTIPLE if lanes == 1 else 1
    width, align = per_chunk * lanes, f"align {dtype[1]}"
    element, chunk = type_of(dtype, lanes), type_of(dtype, width)

    def chunks_from(column: str) -> tuple[str, tuple[str, str, str]]:
        return _count_from(w, w.let(f"udiv i32 {column}, {per_chunk}"), stride // per_chunk)

    def load(kind: str, row: str, k: str) -> str:
        return w.let(f"load {kind}, ptr {w.offset(row, k, kind)}, {align}")

    def spread(x: str) -> str:
        return w.shuffle(x, dtype, 1, [0] * width) if lanes == 1 else x

    def scaled_row(j: str) -> str:
        row = w.offset("%u", j, f"[{stride} x {element}]")
        pivot, nan = load(element, row, j), literal(float("nan"), dtype, lanes)
        positive = w.operate("lt", [literal(0.0, dtype, lanes), pivot], dtype, lanes)
        pivot = w.let(
            f"select {type_of('b1', lanes)} {positive}, {element} {pivot}, {element} {nan}"
        )
        root = w.operate("sqrt", [pivot], dtype, lanes)
        scale = spread(w.operate("div", [literal(1.0, dtype, lanes), root], dtype, lanes))
        k, loop = chunks_from(j)
        value = w.operate("mul", [load(chunk, row, k), scale], dtype, width)
        w.do(f"store {chunk} {value}, ptr {w.offset(row, k, chunk)}, {align}")
        w.close_count(*loop)
        return row

    total = size * stride * lanes * int(dtype[1])
    w.do(f"call void @llvm.memcpy.p0.p0.i64(ptr %u, ptr %a, i64 {total}, i1 0)")
    j, pivots = _count_from(w, "0", size - 1)
    above = scaled_row(j)
    i, rows = _count_from(w, w.let(f"add i32 {j}, 1"), size)
    row, factor = w.offset("%u", i, f"[{stride} x {element}]"), spread(load(element, above, i))
    k, columns = chunks_from(i)
    product = w.operate("mul", [factor, load(chunk, above, k)], dtype, width)
    rest = w.operate("sub", [load(chunk, row, k), product], dtype, width)
    w.do(f"store {chunk} {rest}, ptr {w.offset(row, k, chunk)}, {align}")
    for loop in (columns, rows, pivots):
        w.close_count(*loop)
    scaled_row(str(size - 1))
    return w.function(f"internal void @{name}(ptr noalias %u, ptr %a)")


def substitution_function(
    name: str, dtype: str, size: int, stride: int, backward: bool, lanes: tuple[int, int]
) -> str:
    """`name(x, u, b)` for u @ x = b if `backward`, and else u.T @ x = b.

    `lanes` gives the values per element of `u` and of `b`.
    """
    w, wide = Writer({}), max(lanes)
    element = type_of(dtype, wide)

    def place(k: str) -> str:
        return w.let(f"sub i32 {size - 1}, {k}") if backward else k

    def load(start: str, k: str, own: int) -> str:
        x = w.let(f"load {type_of(dtype, own)}, ptr {w.offset(start, k, type_of(dtype, own))}")
        return x if own == wide else w.shuffle(x, dtype, 1, [0] * wide)

    def entry(known: str, other: str) -> str:
        row, column = (other, known) if backward else (known, other)
        return load(
            w.offset("%u", row, f"[{stride} x {type_of(dtype, lanes[0])}]"), column, lanes[0]
        )

    def store(k: str, value: str) -> str:
        w.do(f"store {element} {value}, ptr {w.offset('%x', k, element)}")
        return value

    def solved(j: str) -> str:
        return store(j, w.operate("div", [load("%x", j, wide), entry(j, j)], dtype, wide))

    k, loop = _count_from(w, "0", size)
    store(k, load("%b", k, lanes[1]))
    w.close_count(*loop)
    step, outer = _count_from(w, "0", size - 1)
    value = solved(j := place(step))
    later, inner = _count_from(w, w.let(f"add i32 {step}, 1"), size)
    product = w.operate("mul", [entry(j, k := place(later)), value], dtype, wide)
    store(k, w.operate("sub", [load("%x", k, wide), product], dtype, wide))
    w.close_count(*inner)
    w.close_count(*outer)
    solved(place(str(size - 1)))
    return w.function(f"internal void @{name}(ptr noalias %x, ptr %u, ptr %b)")
