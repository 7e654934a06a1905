"""Arrays that loops update at run-time indices: equal to JAX's results, and without copies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kinegrad.compiler import kernel
from kinegrad.compiler.cpu.segments import SegmentGenerator

SHAPE = (20, 3)


def random_statement(rng, depth):
    """A function that advances two tables and a number, by writes, reads, branches and loops."""
    kind, scale = rng.integers(11 if depth else 7), rng.uniform(5, 50)
    inner = [random_block(rng, depth - 1) for _ in range(2)] if kind >= 7 else []

    def run(a, b, x):
        i = (scale * jnp.sin(scale * x)).astype(jnp.int32)  # sometimes out of range
        row = a[jnp.abs(i) % len(a)]
        match kind:
            case 0:
                return a.at[i].add(jnp.cos(row + x), mode="drop"), b, x + row[0]
            case 1:
                return a, jax.lax.dynamic_update_slice(b, jnp.outer(row, row)[:2], (i, i)), -x
            case 2:  # reads the old table after the write
                return a.at[i, 1].set(x), b, jnp.sin(x + a[(i + 1) % len(a)].sum() + a[i, 1])
            case 3:
                return b, a, x
            case 4:
                return a.at[(i + jnp.arange(7) ** 2) % len(a), 2].max(x), b, x + b[3, 1]
            case 5:
                return a, jnp.sin(a + b), x
            case 6:
                return a.at[i].set(row[::-1]), a, x + 0.1
            case 7:
                return jax.lax.cond(jnp.sin(scale * x) > 0, *inner, a, b, x)
            case 8:
                sides = [inner[0], lambda *same: same][:: 1 if scale > 25 else -1]
                return jax.lax.cond(jnp.sin(scale * x) > 0, *sides, a, b, x)
            case 9:
                return jax.lax.fori_loop(0, 3, lambda _, y: inner[0](*y), (a, b, x))
        return jax.lax.fori_loop(0, jnp.abs(i) % 4, lambda _, y: inner[0](*y), (a, b, x))

    return run


def random_block(rng, depth):
    statements = [random_statement(rng, depth) for _ in range(rng.integers(1, 4))]

    def run(*values):
        for statement in statements:
            a, b, x = statement(*values)
            values = a, b, jnp.round(64 * jnp.sin(x)) / 64  # so that rounding changes no index
        return values

    return run


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow_after(6)
def test_random_updates_equal_jax(seed):
    rng = np.random.default_rng(seed)
    block = random_block(rng, depth=2)

    def program(a, x):
        def visit(carried, _):
            a, b, x = block(*carried)
            i = (10 * x).astype(jnp.int32)
            return (a.at[i, 0].add(1.0), b.at[-i, 1].add(1.0), x), carried[0][i]

        return jax.lax.scan(visit, (a, jnp.zeros(SHAPE), x), length=3)

    a, x = rng.normal(size=(9, *SHAPE)), rng.normal(size=9)
    a[:, 0] = a[0, 0]
    reference, compiled = jax.jit(program), kernel(program)
    for axes, args in (((0, 0), (a, x)), ((None, 0), (a[0], x)), ((0, None), (a, x[0]))):
        found = jax.vmap(compiled, axes)(*args)
        for k in range(len(x)):
            row = [y[k] if axis == 0 else y for y, axis in zip(args, axes, strict=True)]
            for y, z in zip(*map(jax.tree.leaves, (found, reference(*row))), strict=True):
                np.testing.assert_allclose(y[k], z, 1e-9, 1e-9)
    for y, z in zip(*(jax.tree.leaves(f(a[0], x[0])) for f in (compiled, reference)), strict=True):
        np.testing.assert_allclose(y, z, 1e-9, 1e-9)


def test_a_work_list_is_filled_in_place(monkeypatch, tmp_path):
    def compact(x):
        def visit_row(carried, row):
            def visit(k, carried):
                items, count = carried
                previous = items[jnp.maximum(count - 1, 0), 0]
                return jax.lax.cond(
                    row[k] > 0,
                    lambda: (items.at[count].set(jnp.stack([row[k], previous])), count + 1),
                    lambda: carried,
                )

            return jax.lax.fori_loop(0, 5 + (row[0] > 0), visit, carried), None

        return jax.lax.scan(visit_row, (jnp.zeros((600, 2)), 0), x)[0][0]

    copies, copy = [], SegmentGenerator._copy
    monkeypatch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(SegmentGenerator, "_copy", lambda *args: copies.append(args) or copy(*args))
    x = np.random.default_rng(0).normal(size=(7, 100, 6))
    np.testing.assert_array_equal(jax.vmap(kernel(compact))(x), jax.vmap(compact)(x))
    assert len(copies) == 1  # of the zeros
    np.testing.assert_array_equal(kernel(compact)(x[0]), compact(x[0]))
    assert len(copies) == 2


def test_a_long_scatter_and_its_gradient():
    def spread(values, indices):
        return jnp.sin(jnp.zeros((700, 3)).at[indices].add(values)).sum()

    rng = np.random.default_rng(0)
    values, indices = rng.normal(size=(5, 900, 3)), rng.integers(-800, 800, (5, 900))
    found, expected = (
        jax.vmap(jax.value_and_grad(f))(values, indices) for f in (kernel(spread), spread)
    )
    for y, z in zip(found, expected, strict=True):
        np.testing.assert_allclose(y, z, 1e-10, 1e-10)


def test_a_write_that_all_rows_share_leaves_them_the_old_array_to_read():
    def before_and_after(table, k, i):
        return table[i], table.at[k].set(-1.0)[i]

    table, indices = np.arange(2000.0), np.arange(19) % 7
    found = jax.vmap(kernel(before_and_after), (None, None, 0))(table, 3, indices)
    np.testing.assert_array_equal(found, [indices, np.where(indices == 3, -1, indices)])
