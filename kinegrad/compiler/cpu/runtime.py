"""The runtime library that all kernels share.

`threads.ll` spreads blocks of rows over threads, and `runtime.ll` serves XLA's calls with it. The
functions generated here transpose between rows (an array of structures) and SIMD lanes (a structure
of arrays).
"""

from __future__ import annotations

import itertools
from importlib import resources

import numpy as np

from kinegrad.compiler.cpu.llvm_ir import FunctionWriter, index_vector
from kinegrad.compiler.passes.allocation import stored_dtype

_CLAIM_COST = 20_000  # instructions' worth of blocks that a thread claims at a time
_THREAD_COST = 100_000  # instructions' worth of blocks that justify waking a thread
_MOVER_PARAMETERS = "(ptr noalias %lanes, ptr noalias %data, i64 %size, i64 %first, i64 %rows)"
# Without "stackrealign", most spilled vectors would straddle two cache lines.
FOOTER = """
attributes #0 = { noinline nounwind "stackrealign"
                  "min-legal-vector-width"="512" "prefer-vector-width"="512" }
!0 = !{!"branch_weights", i32 1, i32 100000}
"""


def rows_worth(lanes: int, block_cost: int) -> tuple[int, int]:
    """How many of a kernel's rows are worth a claim, and how many are worth a thread."""
    claim, thread = (lanes * -(-cost // (block_cost + 1)) for cost in (_CLAIM_COST, _THREAD_COST))
    return claim, thread


def kernel_handler(
    prepare: str, block: str, scratch_bytes: int, lanes: int, block_cost: int
) -> str:
    """The entry point for XLA, and the last lines of a kernel's module."""
    sizes = scratch_bytes, lanes, *rows_worth(lanes, block_cost)
    return _handler("kinegrad_run_kernel", [prepare, block], sizes)


def program_handler(run: str, arena_bytes: int, scratch_bytes: int, helpers: int) -> str:
    """The same for a program, whose arena goes on with `scratch_bytes` for each thread."""
    return _handler("kinegrad_run_program", [run], (arena_bytes, scratch_bytes, helpers))


def _handler(driver: str, functions: list[str], numbers: tuple[int, ...]) -> str:
    args = ["ptr %frame", *(f"ptr @{name}" for name in functions), *(f"i64 {x}" for x in numbers)]
    return f"""
declare ptr @{driver}({", ".join(arg.split()[0] for arg in args)})
define ptr @handler(ptr %frame) #0 {{
  %error = call ptr @{driver}({", ".join(args)})
  ret ptr %error
}}
{FOOTER}"""


def table(name: str, data: bytes, dtype: str) -> str:
    stored = np.frombuffer(data, dtype).astype(stored_dtype(dtype)).tobytes()
    text = stored.hex(" ").replace(" ", "\\")
    return f'@{name} = private constant [{len(stored)} x i8] c"\\{text}", align 64'


def mover_name(direction: str, width: int, lanes: int) -> str:
    """The function that does `gather` or `scatter` on rows of `width`-byte elements.

    The direction `repeat` copies one uniform buffer into each row.
    """
    return f"kinegrad_{direction}_{width}_{lanes}"


def module(lanes: int) -> tuple[str, list[str]]:
    """The shared code for kernels with this many lanes, and the names that it exports."""
    if lanes == 1:
        driver = [source_text("threads.ll"), source_text("runtime.ll")]
        entries = ["kinegrad_launch", "kinegrad_run_kernel", "kinegrad_run_program"]
    else:
        driver, entries = [], []
    functions = movers(lanes)
    return "\n".join([*driver, *functions.values(), FOOTER]), [*entries, *functions]


def source_text(name: str, package: str = __package__) -> str:
    return resources.files(package).joinpath(name).read_text("utf-8")


def movers(lanes: int) -> dict[str, str]:
    """The functions that `mover_name` names, for kernels with this many lanes."""
    if lanes == 1:
        return {mover_name("repeat", width, 1): _repeat(width) for width in (4, 8)}
    kinds = itertools.product(("gather", "scatter"), (4, 8), [lanes])
    return {mover_name(*kind): _transposer(*kind) for kind in kinds}


def _repeat(width: int) -> str:
    w = FunctionWriter({})
    size, count = w.let(f"mul i64 %size, {width}"), w.let("trunc i64 %rows to i32")
    label, k = w.begin_loop()
    row = w.let(f"add i64 %first, {w.let(f'zext i32 {k} to i64')}")
    address = w.let(f"getelementptr i8, ptr %data, i64 {w.let(f'mul i64 {row}, {size}')}")
    w.memcpy(address, "%lanes", size)
    w.end_loop(label, k, count)
    return w.function(f"void @{mover_name('repeat', width, 1)}{_MOVER_PARAMETERS}")


def _transposer(direction: str, width: int, lanes: int) -> str:
    """A gather or scatter, which transposes one square tile of rows and columns at a time.

    In the last block of a batch, the spare lanes repeat the last row.
    """
    w, scalar = FunctionWriter({}), f"i{8 * width}"
    vector, mask_type = f"<{lanes} x {scalar}>", f"<{lanes} x i1>"
    intrinsic = f"@llvm.masked.{'load' if direction == 'gather' else 'store'}.v{lanes}{scalar}.p0"
    last, starts = w.let("sub i64 %rows, 1"), []
    for lane in range(lanes):
        row = w.let(f"call i64 @llvm.smin.i64(i64 {lane}, i64 {last})")
        row = w.let(f"mul i64 %size, {w.let(f'add i64 %first, {row}')}")
        starts.append(w.let(f"getelementptr {scalar}, ptr %data, i64 {row}"))
    size = w.let("trunc i64 %size to i32")
    tiles = w.let(f"udiv i32 {w.let(f'add i32 {size}, {lanes - 1}')}, {lanes}")

    label, k = w.begin_loop()
    column = w.let(f"mul i32 {k}, {lanes}")
    left = w.let(f"sub i32 {size}, {column}")
    columns_left = w.shuffle(left, "i4", 1, [0] * lanes)
    mask = f"{mask_type} " + w.let(f"icmp slt {index_vector(range(lanes))}, {columns_left}")
    in_rows = [w.offset(start, column, scalar) for start in starts]
    tile = w.offset("%lanes", column, vector)
    in_lanes = [w.offset(tile, j, vector) for j in range(lanes)]
    if direction == "gather":
        load = f"call {vector} {intrinsic}(ptr {{}}, i32 {width}, {mask}, {vector} zeroinitializer)"
        values = [w.let(load.format(address)) for address in in_rows]
    else:
        values = [w.let(f"load {vector}, ptr {address}, align {width}") for address in in_lanes]

    half = lanes // 2
    halves = [
        index_vector(start + j // 2 + j % 2 * lanes for j in range(lanes)) for start in (0, half)
    ]
    for _ in range(half.bit_length()):  # log2(lanes) perfect shuffles transpose a tile
        values = [
            w.let(f"shufflevector {vector} {values[j]}, {vector} {values[j + half]}, {indices}")
            for j in range(half)
            for indices in halves
        ]
    plain_store = f"store {vector} {{}}, ptr {{}}, align {width}"
    masked_store = f"call void {intrinsic}({vector} {{}}, ptr {{}}, i32 {width}, {mask})"

    def store(instruction: str, addresses: list[str]) -> None:
        for value, address in reversed(list(zip(values, addresses, strict=True))):
            w.emit(instruction.format(value, address))

    if direction == "gather":
        store(plain_store, in_lanes)
    else:  # on AMD's processors, a masked store takes several times as long as a plain one
        whole, partial, done = w.name(), w.name(), w.name()
        w.emit(f"br i1 {w.let(f'icmp sge i32 {left}, {lanes}')}, label %{whole}, label %{partial}")
        for block, instruction in ((whole, plain_store), (partial, masked_store)):
            w.start(block)
            store(instruction, in_rows)
            w.emit(f"br label %{done}")
        w.start(done)
    w.end_loop(label, k, tiles)
    return w.function(f"void @{mover_name(direction, width, lanes)}{_MOVER_PARAMETERS}")
