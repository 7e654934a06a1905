"""A dense product, blocked so that its sums stay in registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kinegrad.compiler.instructions import Writer, mangled, type_of
from kinegrad.compiler.machine import Target

_BLOCK_ROWS = 4
_ZERO = "zeroinitializer"
_Move = tuple[int | str, int, int]  # how many times, by how many rows and columns


class Operand(NamedTuple):
    lanes: int  # values in each element
    row: int  # elements from one row to the next
    column: int  # likewise. It is 1, except in the first factor.


def matmul_function(
    name: str, dtype: str, sizes: tuple[int, int, int], given: Sequence[Operand], target: Target
) -> str:
    """`name(c, a, b)` for c = a @ b, or `name(c, a, b, d)` for c = a @ b + d.

    A vector holds as many columns as the lanes leave room for, so one lane uses SIMD as well.
    """
    (m, k, n), lanes = sizes, max(x.lanes for x in given)
    w, scalar, align = Writer({}), type_of(dtype), dtype[1]
    in_vector = max(1, target.vector_bytes // (lanes * int(align)))  # columns
    operands = dict(zip("cabd", (Operand(lanes, n, 1), *given), strict=False))

    def at(matrix: str, start: str, *moves: _Move) -> str:
        x = operands[matrix]
        for times, rows, columns in moves:
            stride = (rows * x.row + columns * x.column) * x.lanes
            count = (
                w.let(f"mul i32 {times}, {stride}") if isinstance(times, str) else times * stride
            )
            start = w.offset(start, count, scalar)
        return start

    def masked(how: str, count: int, least: int = 2) -> tuple[str, int, str]:
        """LLVM splits a vector into scalars unless its length is a power of two."""
        width = max(least, 1 << (count - 1).bit_length())
        mask = ", ".join(f"i1 {int(j < count)}" for j in range(width))
        intrinsic = f"@llvm.masked.{how}.{mangled(dtype, width)}.p0"
        return intrinsic, width, f"i32 {align}, <{width} x i1> <{mask}>"

    def load(matrix: str, start: str, count: int, width: int) -> str:
        """So many elements of a row, as a vector with all of the result's lanes."""
        own = operands[matrix].lanes
        intrinsic, loaded, mask = masked("load", count * own, width if own == lanes else 2)
        kind = type_of(dtype, loaded)
        x = w.let(f"call {kind} {intrinsic}(ptr {start}, {mask}, {kind} {_ZERO})")
        if own == lanes:
            return x
        return w.shuffle(x, dtype, loaded, (j // lanes for j in range(width)))

    def block(corner: dict[str, str], rows: int, columns: int) -> None:
        width = masked("store", min(columns, in_vector) * lanes)[1]
        counts = {j: min(in_vector, columns - j) for j in range(0, columns, in_vector)}
        kind, sums = type_of(dtype, width), {(i, j): w.name() for i in range(rows) for j in counts}
        fused = f"@llvm.fmuladd.{mangled(dtype, width)}"

        def piece(matrix: str, i: int | str, j: int) -> str:
            return at(matrix, corner[matrix], (i, 1, 0), (j, 0, 1))

        starts = {
            (i, j): load("d", piece("d", i, j), counts[j], width) if "d" in operands else _ZERO
            for i, j in sums
        }
        label, step = w.open_count()
        for place, total in sums.items():
            sources = f"[{starts[place]}, %{label}.before], [%{total}.next, %{label}.latch]"
            w.do(f"%{total} = phi {kind} {sources}")
        b = {j: load("b", piece("b", step, j), count, width) for j, count in counts.items()}
        for i in range(rows):
            a, a_lanes = at("a", corner["a"], (step, 0, 1), (i, 1, 0)), given[0].lanes
            a = w.let(f"load {type_of(dtype, a_lanes)}, ptr {a}, align {align}")
            a = w.shuffle(a, dtype, a_lanes, (j % a_lanes for j in range(width)))
            for j in counts:
                terms = f"{kind} {a}, {kind} {b[j]}, {kind} %{sums[i, j]}"
                w.do(f"%{sums[i, j]}.next = call {kind} {fused}({terms})")
        w.close_count(label, step, k)
        for (i, j), total in sums.items():
            store, _, mask = masked("store", counts[j] * lanes, width)
            w.do(f"call void {store}({kind} %{total}.next, ptr {piece('c', i, j)}, {mask})")

    # Panels are the outer loop, so that one stays in the first cache while all rows pass.
    for first, columns, panels in _runs(n, in_vector * target.panel_vectors):
        outer, j = w.open_count()
        across: list[_Move] = [(first, 0, 1), (j, 0, columns)]
        for first_row, rows, row_blocks in _runs(m, _BLOCK_ROWS):
            inner, i = w.open_count()
            down: list[_Move] = [(first_row, 1, 0), (i, rows, 0)]
            moves = {"a": down, "b": across, "c": down + across, "d": down + across}
            block({x: at(x, f"%{x}", *moves[x]) for x in operands}, rows, columns)
            w.close_count(inner, i, row_blocks)
        w.close_count(outer, j, panels)
    sources = ", ".join(f"ptr %{x}" for x in operands if x != "c")
    return w.function(f"internal void @{name}(ptr noalias %c, {sources})")


def _runs(length: int, size: int) -> list[tuple[int, int, int]]:
    """Start, size and count of the whole blocks, and of the remainder."""
    whole, rest = divmod(length, size)
    return [run for run in ((0, size, whole), (length - rest, rest, 1)) if run[1] and run[2]]
