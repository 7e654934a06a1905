"""A program's rules for calls, loops, branches and kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kinegrad.compiler.cpu import native
from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.program import Equation, Program
from kinegrad.compiler.frontend.row_function import RowFunction
from kinegrad.compiler.frontend.tracing import Spec
from kinegrad.compiler.ir.arrays import LONG
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import BOOL, INDEX
from kinegrad.compiler.ir.grid import Axes, Grid
from kinegrad.compiler.programs.builder import StepBuilder, builds, code_of
from kinegrad.compiler.programs.indexing_rules import fetched, window_at
from kinegrad.compiler.programs.steps import (
    IDENTITY,
    BranchStep,
    LaunchStep,
    LoopStep,
    ScalarFunction,
)
from kinegrad.compiler.programs.views import ArrayView
from kinegrad.compiler.rules.elementwise import SCALAR_RULES

Views = Sequence[ArrayView]


@builds("call", "custom_call")
def _call(b: StepBuilder, eqn: Equation, *args: ArrayView) -> Views:
    operands = eqn.params.get("operands", range(len(args)))
    return b.add_program(eqn.params["body"], [args[k] for k in operands])


def _loop(
    b: StepBuilder,
    initial: Views,
    test: Callable[[Views], ArrayView],
    advance: Callable[[Views, ArrayView], Views],
) -> list[ArrayView]:
    """Replace the carried values by `advance(values, flags)`, while any of `test(values)` holds."""
    carried = [*map(b.copy, initial)]
    with b.block() as head:
        flags = test(carried)
        control = b.reduce(IDENTITY, "or", BOOL, range(flags.ndim), [flags])
        with b.block() as body:
            changes = [
                (x, y) for x, y in zip(carried, advance(carried, flags), strict=True) if x != y
            ]
            # A value that lies in a carried buffer is saved before any of those is overwritten.
            buffers = {x.buffer for x in carried}
            for x, y in [(x, b.copy(y) if y.buffer in buffers else y) for x, y in changes]:
                b.write(x, y)
    b.steps.append(LoopStep(control, [head, body]))
    return carried


@builds("while")
def _while(b: StepBuilder, eqn: Equation, *args: ArrayView) -> Views:
    p = eqn.params
    first_const, first_carried = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]

    def test(carried: Views) -> ArrayView:
        return b.add_program(p["cond_jaxpr"], [*args[:first_const], *carried])[0]

    def advance(carried: Views, flags: ArrayView) -> Views:
        updated = b.add_program(p["body_jaxpr"], [*args[first_const:first_carried], *carried])
        if not flags.shape:
            return updated
        # Under vmap, there is one flag for each of the leading rows of every value.
        select, rows = ScalarFunction(GraphBuilder.select), range(flags.ndim)
        return [
            b.map(select, x.dtype, x.shape, flags.spread(x.shape, rows), y, x) if x.size else x
            for x, y in zip(carried, updated, strict=True)
        ]

    return _loop(b, args[first_carried:], test, advance)


@builds("scan")
def _scan(b: StepBuilder, eqn: Equation, *args: ArrayView) -> Views:
    p = eqn.params
    length, count, first_x = p["length"], p["num_carry"], p["num_consts"] + p["num_carry"]
    consts, initial, xs = args[: p["num_consts"]], args[p["num_consts"] : first_x], args[first_x:]
    if not length:
        return [*initial, *map(b.zeros, eqn.out_types[count:])]
    stacks = [*map(b.declare, eqn.out_types[count:])]
    first, step, end = (length - 1, -1, -1) if p["reverse"] else (0, 1, length)

    def test(carried: Views) -> ArrayView:
        return b.map(ScalarFunction(SCALAR_RULES["ne"]), BOOL, (), carried[0], b.scalar(end, INDEX))

    def advance(carried: Views, _: ArrayView) -> Views:
        def row(x: ArrayView) -> ArrayView:
            shape = (1, *x.shape[1:])
            return window_at(b, x, shape, {0: carried[0]} if x.size else {})

        rows = [fetched(b, row(x)).without(0) for x in xs]
        results = b.add_program(p["body"], [*consts, *carried[1:], *rows])
        for stack, y in zip(stacks, results[count:], strict=True):
            if y.size:
                b.write(row(stack), y.reshape(1, *y.shape))
        add = ScalarFunction(GraphBuilder.add)
        return [b.map(add, INDEX, (), carried[0], b.scalar(step, INDEX)), *results[:count]]

    return _loop(b, [b.scalar(first, INDEX), *initial], test, advance)[1:] + stacks


@builds("cond")
def _cond(b: StepBuilder, eqn: Equation, index: ArrayView, *args: ArrayView) -> Views:
    branches = eqn.params["branches"]
    if (known := index.constant()) is not None:
        return b.add_program(branches[known if 0 <= known < len(branches) else -1], args)
    results, blocks = [*map(b.new_like, eqn.out_types)], []
    for branch in branches:
        with b.block() as steps:
            for result, y in zip(results, b.add_program(branch, args), strict=True):
                b.write(result, y)
        blocks.append(steps)
    b.steps.append(BranchStep(b.contiguous(index), blocks))
    return results


@builds("platform_index")
def _platform_index(b: StepBuilder, eqn: Equation) -> ArrayView:
    platforms = eqn.params["platforms"]
    chosen = next(k for k, names in enumerate(platforms) if names is None or "cpu" in names)
    return b.scalar(chosen, INDEX)


def _launch(b: StepBuilder, args: Views, row: RowFunction, grid: Grid, axes: Axes) -> Views:
    layout, lanes = native.layout_of(row, grid, axes, b.target)
    operands = [
        b.contiguous(x.transpose(*layout.order(has, x.ndim)))
        for x, has, is_read in zip(args, axes, row.read_inputs, strict=True)
        if is_read and x.size
    ]

    def make() -> Views:
        results = [b.new(code_of(s.dtype), layout.grid + s.shape) for s in row.outputs]
        b.steps.append(LaunchStep(row, layout, lanes, operands, [y for y in results if y.size]))
        return [layout.restore(y, grid) for y in results]

    return b.once((row.digest, grid, axes, *operands), make)


@builds("kernel")
def _kernel(b: StepBuilder, eqn: Equation, *args: ArrayView) -> Views:
    return _launch(b, args, **eqn.params)


@builds("cumsum", "cumprod", "cummax", "cummin", "sort", "reduce")
@builds("cholesky", "triangular_solve", "lu")
def _as_kernel(b: StepBuilder, eqn: Equation, *args: ArrayView) -> Views:
    """These primitives are rare between kernels, so each becomes a kernel if it is small."""
    sizes = [math.prod(t.shape) for t in eqn.in_types]
    if not all(sizes):
        raise NotCompilableError(f"it applies '{eqn.name}' to an empty array")
    if max(sizes) > LONG:
        b.prefer_xla(f"it applies '{eqn.name}' to a large array")
    return _launch(b, args, _EquationFunction(eqn), (), ((),) * len(args))


class _EquationFunction(RowFunction):
    """The row function of one equation, which needs no trace."""

    def __init__(self, eqn: Equation) -> None:
        super().__init__(lambda: (None, None), [Spec(*t) for t in eqn.in_types])
        count = len(eqn.inputs)
        inputs, outputs = (*range(count),), (*range(count, count + len(eqn.outputs)),)
        program = Program(inputs, {}, (eqn._replace(inputs=inputs, outputs=outputs),), outputs)
        specs = [Spec(*t) for t in eqn.out_types]
        vars(self).update(
            name=eqn.name, program=program, outputs=specs, read_inputs=(True,) * count
        )
