"""Seeded random programs on arrays in memory, whose lanes take different branches and trips."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from kinegrad.compiler import api, kernel

ROWS, BATCH = 12, 11
TABLE = np.array([3, 11, 0, 14, -2, 7], np.int32)  # some are out of range


def sift(model, table, flags, x):
    """A callee with a loop, a write in place, and results of several types."""
    start = table * model[:3], flags, jnp.int32(0)

    def visit(carried):
        table, flags, k = carried
        return table.at[k].add(jnp.nan_to_num(model[3])), flags.at[k + 1].set(~flags[k]), k + 1

    table, flags, count = lax.while_loop(lambda c: c[2] < 4 * jnp.abs(x), visit, start)
    return jnp.sin(table), flags, count.astype(jnp.int8)


shared_sift = api.shared_kernel(sift)


def random_statement(rng, depth, smooth):
    """A function of a table, a list of flags, a list of bytes and a number.

    smooth: whether reverse mode must be able to differentiate it.
    """
    simple = [0, 1, 2, 3, 4, 5, 6, 7] + [8] * (not smooth)
    nested = [9, 10, 11, 12] + [13, 14] * (not smooth)
    kind, scale = rng.choice(simple + 2 * nested if depth else simple), rng.uniform(5, 20)
    blocks = [random_block(rng, depth - 1, smooth) for _ in range(2 if kind in nested else 0)]

    def run(callee, a, flags, codes, x):
        inner, values = [functools.partial(block, callee) for block in blocks], (a, flags, codes, x)
        i = (scale * jnp.sin(scale * x)).astype(jnp.int32)  # sometimes out of range
        match kind:
            case 0:
                return a.at[i].add(jnp.cos(a[i + 1] * x), mode="drop"), flags, codes, x + a[i, 0]
            case 1:
                return a, flags.at[i].set(~flags[i // 2]), codes.at[-i].add(codes[i] * 7 + 90), x
            case 2:  # bytes as indices
                return a.at[codes[i] % 15, 1].set(x), flags, codes, x + flags[codes[3]]
            case 3:
                window = lax.dynamic_slice(codes, (i,), (3,))
                return a, flags, lax.dynamic_update_slice(codes, window - 1, (i // 3,)), -x
            case 4:
                return a.at[i + TABLE].add(a[:6] / 2), flags.at[TABLE - i].max(x > 0), codes, x
            case 5:  # a list that is filled, and read only where it has been
                listed = api.unread(a).at[i % ROWS].set(a[2] * x).at[0].set(a[i])
                return a, flags, codes, listed[i % ROWS, 1] + listed[0, 2]
            case 6:
                return api.resident(jnp.where(flags[:, None], a[::-1], a)), codes > 0, codes, x
            case 7:  # a write that does not depend on the lane
                ones = jnp.ones_like(a).at[jnp.asarray(TABLE)[codes[0] % 6]].set(a[1])
                return ones, jnp.zeros_like(flags), codes, x + a[i, 1]
            case 8:
                model = jnp.stack([a[0, 0], 0.5, 0.0, jnp.nan if scale > 12 else x])
                a, flags, count = callee(model, a, flags, jnp.sin(x))
                return a, flags, codes.at[i].set(count), x
            case 9:
                return lax.switch(i % 3, [inner[0], lambda *same: same, inner[1]], *values)
            case 10:
                return lax.cond(flags[i], inner[0], lambda *same: same, *values)
            case 11:  # a loop that ends at the last lane's count

                def visit(y, k):
                    return lax.cond(k < i % 4, inner[0], lambda *same: same, *y), None

                return lax.scan(visit, values, np.arange(3, dtype=np.int32))[0]
            case 12:  # a result that the other side leaves unwritten
                b, *_, y = lax.cond(i > 0, inner[0], lambda *same: api.unread(same), *values)
                return (
                    a.at[i].set(jnp.where(i > 0, b[-i], 1.0)),
                    flags,
                    codes,
                    jnp.where(i > 0, y, x),
                )
            case 13:
                return lax.fori_loop(0, i % 4, lambda _, y: inner[0](*y), values)

        def goes_on(carried):
            return (carried[0] < 3) & carried[1][1][i + carried[0]]

        return lax.while_loop(goes_on, lambda c: (c[0] + 1, inner[0](*c[1])), (0, values))[1]

    return run


def random_block(rng, depth, smooth):
    statements = [random_statement(rng, depth, smooth) for _ in range(rng.integers(1, 4))]

    def run(callee, *values):
        for statement in statements:
            *arrays, x = statement(callee, *values)
            x = jnp.sin(x)  # it is then rounded, so that no index depends on its last bits
            values = *arrays, x - lax.stop_gradient(x) + jnp.round(64 * x) / 64
        return values

    return run


def random_program(rng, smooth):
    block = random_block(rng, 2, smooth)

    def program(callee, a, flags, codes, x):
        def visit(carried, _):
            a, flags, codes, x = block(callee, *carried)
            i = (10 * x).astype(jnp.int32)
            written = a.at[i, 0].add(x), flags.at[i].set(True), codes.at[i].add(1)
            return (*written, x), carried[0][i]

        return lax.scan(visit, (a, flags, codes, x), length=2)

    return functools.partial(program, shared_sift), functools.partial(program, sift)


def assert_same_in_lanes(rng, compiled, reference):
    """On one row, on a batch, and on a batch that shares some arguments."""
    args = (
        rng.normal(size=(BATCH, ROWS, 3)),
        rng.random((BATCH, ROWS)) < 0.6,
        rng.integers(-128, 128, (BATCH, ROWS), np.int8),
        rng.normal(size=BATCH),
    )
    reference = jax.jit(reference)
    for axes in ((0, 0, 0, 0), tuple(rng.permutation([None, None, None, 0])), (None,) * 4):
        rows = [
            [y[k if axis == 0 else 0] for y, axis in zip(args, axes, strict=True)]
            for k in range(BATCH)
        ]
        given = [y if axis == 0 else y[0] for y, axis in zip(args, axes, strict=True)]
        found = jax.jit(jax.vmap(compiled, axes, axis_size=BATCH))(*given)
        expected = jax.tree.map(lambda *y: np.stack(y), *(reference(*row) for row in rows))
        for y, z in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            np.testing.assert_allclose(y, z, 1e-9, 1e-9)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow_after(2)
def test_random_programs_equal_jax(seed):
    rng = np.random.default_rng(seed)
    program, reference = random_program(rng, smooth=False)
    assert_same_in_lanes(rng, kernel(program), reference)


@pytest.mark.parametrize("seed", range(100, 106))
@pytest.mark.slow_after(1)
def test_their_gradients_equal_those_of_jax(seed):
    def gradient(program):
        def loss(*args):
            (a, *_, x), rows = program(*args)
            return jnp.sin(a).sum() + x + jnp.cos(rows).sum()

        return jax.grad(loss, (0, 3))

    rng = np.random.default_rng(seed)
    program, reference = random_program(rng, smooth=True)
    assert_same_in_lanes(rng, gradient(kernel(program)), gradient(reference))
