"""A dense product of row-major buffers, blocked so that its sums stay in registers."""

from __future__ import annotations

from kinegrad.compiler.instructions import Writer, mangled, type_of

_BLOCK_ROWS = 4


def matmul_function(
    name: str, dtype: str, sizes: tuple[int, int, int], lanes: tuple[int, int], panel_bytes: int
) -> str:
    """`name(c, a, b)` for c = a @ b. `lanes` gives the values per element of `a` and of `b`.

    A panel of columns is one long vector, so a product with one lane uses SIMD as well.
    """
    (m, k, n), (a_lanes, b_lanes), c_lanes = sizes, lanes, max(lanes)
    w, scalar, align = Writer({}), type_of(dtype), dtype[1]

    def at(base: str, *terms: tuple[str, int]) -> str:
        for counter, stride in terms:
            base = w.offset(base, counter, f"[{stride} x {scalar}]")
        return base

    def masked(how: str, count: int) -> tuple[str, int, str]:
        """LLVM splits a vector into scalars unless its length is a power of two."""
        width = max(2, 1 << (count - 1).bit_length())
        mask = ", ".join(f"i1 {int(j < count)}" for j in range(width))
        intrinsic = f"@llvm.masked.{how}.{mangled(dtype, width)}.p0"
        return intrinsic, width, f"i32 {align}, <{width} x i1> <{mask}>"

    def block(c: str, a: str, b: str, rows: int, columns: int) -> None:
        store, width, store_mask = masked("store", columns * c_lanes)
        load, loaded, load_mask = masked("load", columns * b_lanes)
        kind, sums = type_of(dtype, width), [w.name() for _ in range(rows)]
        label, step = w.open_count()
        for total in sums:
            sources = f"[zeroinitializer, %{label}.before], [%{total}.next, %{label}.latch]"
            w.do(f"%{total} = phi {kind} {sources}")
        row, start = type_of(dtype, loaded), at(b, (step, n * b_lanes))
        panel = w.let(f"call {row} {load}(ptr {start}, {load_mask}, {row} zeroinitializer)")
        if b_lanes < c_lanes:
            panel = w.shuffle(panel, dtype, loaded, (j // c_lanes for j in range(width)))
        for i, total in enumerate(sums):
            place = w.offset(at(a, (step, a_lanes)), i * k * a_lanes, scalar)
            x = w.let(f"load {type_of(dtype, a_lanes)}, ptr {place}, align {align}")
            x = w.shuffle(x, dtype, a_lanes, (j % a_lanes for j in range(width)))
            terms = f"{kind} {x}, {kind} {panel}, {kind} %{total}"
            w.do(f"%{total}.next = call {kind} @llvm.fmuladd.{mangled(dtype, width)}({terms})")
        w.close_count(label, step, k)
        for i, total in enumerate(sums):
            place = w.offset(c, i * n * c_lanes, scalar)
            w.do(f"call void {store}({kind} %{total}.next, ptr {place}, {store_mask})")

    for first_row, rows, row_blocks in _runs(m, _BLOCK_ROWS):
        outer, i = w.open_count()
        a = at(w.offset("%a", first_row * k * a_lanes, scalar), (i, rows * k * a_lanes))
        for first, columns, panels in _runs(n, max(1, panel_bytes // (c_lanes * int(align)))):
            inner, j = w.open_count()
            b = at(w.offset("%b", first * b_lanes, scalar), (j, columns * b_lanes))
            corner = w.offset("%c", (first_row * n + first) * c_lanes, scalar)
            block(at(corner, (i, rows * n * c_lanes), (j, columns * c_lanes)), a, b, rows, columns)
            w.close_count(inner, j, panels)
        w.close_count(outer, i, row_blocks)
    return w.function(f"internal void @{name}(ptr noalias %c, ptr %a, ptr %b)")


def _runs(length: int, size: int) -> list[tuple[int, int, int]]:
    """Start, size and count of the whole blocks, and of the remainder."""
    whole, rest = divmod(length, size)
    return [run for run in ((0, size, whole), (length - rest, rest, 1)) if run[1] and run[2]]
