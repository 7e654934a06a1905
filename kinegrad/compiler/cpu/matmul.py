"""Generate a dense matrix product, with register blocking of the accumulators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kinegrad.compiler.cpu.llvm_ir import FunctionWriter, mangled, type_of
from kinegrad.compiler.cpu.machine import Target

_TILE_ROWS = 6
_ZERO = "zeroinitializer"
_Displacement = tuple[int | str, int, int]  # a count of steps, and the rows and columns in one step


class MatmulOperand(NamedTuple):
    lanes: int  # values in each element
    row_stride: int  # in elements
    column_stride: int  # in elements. It is 1, except in the first factor.


def matmul_function(
    name: str,
    dtype: str,
    sizes: tuple[int, int, int],
    inputs: Sequence[MatmulOperand],
    target: Target,
) -> str:
    """`name(c, a, b)` for c = a @ b, or `name(c, a, b, d)` for c = a @ b + d.

    A vector holds as many columns as fit beside the lanes, so even one lane uses SIMD.
    """
    (m, k, n), lanes = sizes, max(x.lanes for x in inputs)
    w, scalar, align = FunctionWriter({}), type_of(dtype), dtype[1]
    columns_per_vector = max(1, target.vector_bytes // (lanes * int(align)))  # columns
    operands = dict(zip("cabd", (MatmulOperand(lanes, n, 1), *inputs), strict=False))

    def address(matrix: str, start: str, *displacements: _Displacement) -> str:
        x = operands[matrix]
        for times, rows, columns in displacements:
            stride = (rows * x.row_stride + columns * x.column_stride) * x.lanes
            count = (
                w.let(f"mul i32 {times}, {stride}") if isinstance(times, str) else times * stride
            )
            start = w.offset(start, count, scalar)
        return start

    def masked(access: str, count: int, min_width: int = 2) -> tuple[str, int, str]:
        """The intrinsic, width and last arguments of a masked load or store of `count` values.

        The width is a power of two, because LLVM splits any other vector into scalars.
        """
        width = max(min_width, 1 << (count - 1).bit_length())
        mask = ", ".join(f"i1 {int(j < count)}" for j in range(width))
        intrinsic = f"@llvm.masked.{access}.{mangled(dtype, width)}.p0"
        return intrinsic, width, f"i32 {align}, <{width} x i1> <{mask}>"

    def load(matrix: str, start: str, count: int, width: int) -> str:
        """Load `count` elements of a row, as a vector with all of the result's lanes."""
        operand_lanes = operands[matrix].lanes
        intrinsic, loaded, mask = masked(
            "load", count * operand_lanes, width if operand_lanes == lanes else 2
        )
        kind = type_of(dtype, loaded)
        x = w.let(f"call {kind} {intrinsic}(ptr {start}, {mask}, {kind} {_ZERO})")
        if operand_lanes == lanes:
            return x
        return w.shuffle(x, dtype, loaded, (j // lanes for j in range(width)))

    def tile(corner: dict[str, str], rows: int, columns: int) -> None:
        """The micro-kernel, which computes one tile of the result in registers."""
        width = masked("store", min(columns, columns_per_vector) * lanes)[1]
        counts = {
            j: min(columns_per_vector, columns - j) for j in range(0, columns, columns_per_vector)
        }
        kind = type_of(dtype, width)
        accumulators = {(i, j): w.name() for i in range(rows) for j in counts}
        fma = f"@llvm.fmuladd.{mangled(dtype, width)}"

        def element_address(matrix: str, i: int | str, j: int) -> str:
            return address(matrix, corner[matrix], (i, 1, 0), (j, 0, 1))

        starts = {
            (i, j): load("d", element_address("d", i, j), counts[j], width)
            if "d" in operands
            else _ZERO
            for i, j in accumulators
        }
        label, step = w.begin_loop()
        for cell, accumulator in accumulators.items():
            sources = f"[{starts[cell]}, %{label}.before], [%{accumulator}.next, %{label}.latch]"
            w.emit(f"%{accumulator} = phi {kind} {sources}")
        b = {
            j: load("b", element_address("b", step, j), count, width) for j, count in counts.items()
        }
        for i in range(rows):
            a, a_lanes = address("a", corner["a"], (step, 0, 1), (i, 1, 0)), inputs[0].lanes
            a = w.let(f"load {type_of(dtype, a_lanes)}, ptr {a}, align {align}")
            a = w.shuffle(a, dtype, a_lanes, (j % a_lanes for j in range(width)))
            for j in counts:
                terms = f"{kind} {a}, {kind} {b[j]}, {kind} %{accumulators[i, j]}"
                w.emit(f"%{accumulators[i, j]}.next = call {kind} {fma}({terms})")
        w.end_loop(label, step, k)
        for (i, j), accumulator in accumulators.items():
            store, _, mask = masked("store", counts[j] * lanes, width)
            destination = element_address("c", i, j)
            w.emit(f"call void {store}({kind} %{accumulator}.next, ptr {destination}, {mask})")

    # Panels are the outer loop, so that one panel of `b` stays in the L1 cache for all rows.
    for first, columns, panels in _tilings(n, columns_per_vector * target.panel_vectors):
        outer, j = w.begin_loop()
        across: list[_Displacement] = [(first, 0, 1), (j, 0, columns)]
        for first_row, rows, row_blocks in _tilings(m, _TILE_ROWS):
            inner, i = w.begin_loop()
            down: list[_Displacement] = [(first_row, 1, 0), (i, rows, 0)]
            displacements = {"a": down, "b": across, "c": down + across, "d": down + across}
            tile({x: address(x, f"%{x}", *displacements[x]) for x in operands}, rows, columns)
            w.end_loop(inner, i, row_blocks)
        w.end_loop(outer, j, panels)
    sources = ", ".join(f"ptr %{x}" for x in operands if x != "c")
    return w.function(f"internal void @{name}(ptr noalias %c, {sources})")


def _tilings(length: int, size: int) -> list[tuple[int, int, int]]:
    """Start, size and count of the full tiles, and of the remainder."""
    full_tiles, remainder = divmod(length, size)
    runs = (0, size, full_tiles), (length - remainder, remainder, 1)
    return [(start, width, count) for start, width, count in runs if width and count]
