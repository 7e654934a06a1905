"""A program's rules and its arena, against JAX on the same inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiler.random_programs import random_program, random_rows
from jax import lax

from kinegrad.compiler import executables, kernel
from kinegrad.compiler.executables import stored_jit

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, 1.0, -1.0, 2.5, 3e9]


@pytest.fixture(autouse=True)
def _no_xla(monkeypatch):
    monkeypatch.setattr(executables, "_on_xla", lambda *_: pytest.fail("it ran on XLA"))


def check(fn, *cases, tolerance=1e-12):
    program, reference = stored_jit(fn), jax.jit(fn)
    for args in cases:
        before = jax.tree.map(np.copy, args)
        given = jax.tree.map(jnp.asarray, args)
        found, expected = program(*given), reference(*args)
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        for k, (x, y) in enumerate(zip(*map(jax.tree.leaves, (found, expected)), strict=True)):
            assert (x.shape, x.dtype) == (y.shape, y.dtype)
            if y.dtype.kind == "f":
                np.testing.assert_allclose(x, y, tolerance, tolerance, err_msg=f"result {k}")
            else:
                np.testing.assert_array_equal(x, y, err_msg=f"result {k}")
        jax.tree.map(np.testing.assert_array_equal, given, before)


def floats(rng, *shape, special=0.0):
    return np.where(rng.random(shape) < special, rng.choice(SPECIAL, shape), rng.normal(size=shape))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.slow_after(1)
def test_arithmetic_on_floats(dtype):
    binary = [
        "add",
        "sub",
        "mul",
        "div",
        "rem",
        "max",
        "min",
        "pow",
        "atan2",
        "lt",
        "le",
        "eq",
        "ne",
        "gt",
        "ge",
    ]
    unary = [
        "neg",
        "abs",
        "sign",
        "sqrt",
        "rsqrt",
        "floor",
        "ceil",
        "round",
        "is_finite",
        "sin",
        "cos",
        "tanh",
        "exp",
        "log1p",
    ]

    def fn(x, y):
        casts = [x.astype(t) for t in (bool, np.int8, np.int32, np.uint32, np.float32)]
        products = [0.0 * x, x**3, x**-2, jnp.round(x), lax.clamp(y, x, y + 1)]
        chosen = jnp.where(x[0, 0] < y[1, 1], x, y), jnp.where(x < y, 2.0, y[:1])
        results = [getattr(lax, name)(x, y) for name in binary]
        return results, [getattr(lax, name)(x) for name in unary], casts, products, chosen

    rng = np.random.default_rng(0)
    x, y = (floats(rng, 7, 29, special=0.5).astype(dtype) for _ in "xy")
    check(fn, (x, y), tolerance=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.int64, np.int16, np.uint32])
@pytest.mark.slow_after(1)
def test_arithmetic_on_integers(dtype):
    names = [
        "add",
        "sub",
        "mul",
        "div",
        "rem",
        "max",
        "min",
        "bitwise_xor",
        "shift_left",
        "shift_right_logical",
        "lt",
    ]

    def fn(x, y):
        flags = (x < y) & ~(x == 1) | (y > 2)
        totals = x.sum(0, dtype), x.max(1), x.argmin(1), flags.any(0), flags.all(1), flags.max()
        return [getattr(lax, name)(x, y) for name in names], flags, totals, x.astype(float), x @ y.T

    limits = np.iinfo(dtype)
    values = np.array([0, 1, -1, 2, 7, -9, 40, limits.min, limits.max]).astype(dtype)
    check(fn, np.meshgrid(values, values))


def random_view(rng, x):
    """The same kind of array, with other strides."""
    axis = int(rng.integers(x.ndim))
    start, step = int(rng.integers(x.shape[axis] // 2 + 1)), int(rng.integers(1, 3))
    pads = [(*map(int, rng.integers(-(n > 2), 3, 2)), int(rng.integers(2))) for n in x.shape]
    options = [
        lambda: x.transpose(rng.permutation(x.ndim)),
        lambda: jnp.flip(x, axis),
        lambda: lax.slice_in_dim(x, start, None, step, axis),
        lambda: x.reshape(x.shape[::-1]),
        lambda: jnp.broadcast_to(lax.slice_in_dim(x, 0, 1, 1, axis), x.shape),
        lambda: jnp.concatenate([x, lax.slice_in_dim(x, 0, start, 1, axis) + 1], axis),
        lambda: jnp.stack(jnp.unstack(x, axis=axis)[::-1], -1),
        lambda: jnp.split(x, [start], axis)[1],
        lambda: jnp.tile(x, np.where(np.arange(x.ndim) == axis, 2, 1)),
        lambda: lax.pad(x, -7.0, pads),
        lambda: x + lax.broadcasted_iota(x.dtype, x.shape, axis),
    ]
    return options[rng.integers(len(options))]()


def random_uses(rng, x, index):
    """Reductions, products and indexing. Some entries of the vector `index` are out of range."""
    axis, axes = int(rng.integers(3)), tuple(np.flatnonzero(rng.random(3) < 0.6).tolist())
    window = tuple(int(rng.integers(1, n + 1)) for n in x.shape)
    mode, update = rng.choice(["clip", "fill"]), rng.choice(["add", "max", "multiply"])
    at = (slice(None),) * axis + (index,)
    finite = jnp.nan_to_num(x, posinf=1, neginf=-1).clip(-9, 9)
    return [
        *(x.max(axes), x.min(axis), finite.sum(axes), x.sum(axis), x.argmax(axis)),
        jnp.einsum(rng.choice(["abc,abd->acd", "abc,dbc->da", "abc,abc->c"]), finite, finite),
        lax.dynamic_slice(x, index[:3], window),
        lax.dynamic_update_slice(x, lax.slice(finite, (0, 0, 0), window) + 1, index[1:4]),
        x.at[at].get(mode=mode),
        x.at[index, :, index[::-1]].get(mode=mode),
        jax.vmap(lambda row, i: row[i])(x, jnp.resize(index, len(x))),
        getattr(finite.at[at], update)(finite[at] + 1, mode=mode),
        jax.vmap(lambda row, i: row.at[i].set(5.0))(x, jnp.resize(index, len(x))),
    ]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow_after(1)
def test_views_reductions_and_indexing(seed):
    def fn(x, index):
        rng, results = np.random.default_rng(seed), []
        for _ in range(2):
            y = random_view(rng, random_view(rng, random_view(rng, x)))
            results += [y, *random_uses(rng, y, index)]
        return results

    rng = np.random.default_rng(seed)
    shape = rng.permutation([rng.integers(1, 4), rng.integers(2, 7), rng.integers(4, 12)])
    indices = [
        rng.integers(-3, 5, 5),
        rng.integers(-14, 14, 5),
        np.array([2**30, 0, -(2**30), 1, 1]),
    ]
    pairs = zip([0, 0.05, 0.3], indices, strict=True)
    check(fn, *((floats(rng, *shape, special=p), i.astype(np.int32)) for p, i in pairs))


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.slow_after(2)
def test_random_loops_and_branches(seed):
    program = random_program(rng := np.random.default_rng(seed))
    a, b = random_rows(rng, 6, np.float64), random_rows(rng, 6, np.float64)
    fn, cases = (program, zip(a, b, strict=True)) if seed % 3 else (jax.vmap(program), [(a, b)])
    check(fn, *cases, tolerance=1e-7)  # some amplify the rounding of their inputs to 1e-8


def test_carried_arrays_that_share_memory_keep_their_values():
    def fn(x, y, count):
        def turn(carry):
            k, a, b, c, unused = carry
            inner = lax.fori_loop(0, k, lambda i, z: z.at[i].add(a[i + 1]), a)
            a2, b2 = lax.cond(k % 2 == 0, lambda: (b, inner), lambda: (a.T, c[::-1]))
            return k + 1, a2, b2, lax.dynamic_update_slice(c, c[1:3] + a[:2], (k, 0)), unused * 2

        _, a, b, c, _ = lax.while_loop(lambda s: s[0] < count, turn, (0, x + 1, y, x + 1, y))
        swapped = lax.scan(lambda s, row: ((s[1], s[0] + row), s[0]), (a[0], b[0]), c, reverse=True)
        return a, b, c, a, x, x + 1, swapped

    x, y = floats(np.random.default_rng(0), 2, 6, 6)
    check(fn, *((x, y, count) for count in (0, 1, 2, 5)))


def test_kernels_on_grids_in_loops_and_with_narrow_or_empty_operands():
    @kernel
    def rows(x, gain, flag, nothing):
        return jnp.where(flag, jnp.sin(x) * gain, x), x.sum() > 0, nothing

    def fn(x, gains, flags):
        on_grid = jax.vmap(jax.vmap(rows, (0, None, None, None)), (None, 0, 1, None))
        grid = on_grid(x.T, gains, flags, x[:0])

        def body(carry, gain):
            return rows(carry[::-1], gain, flags[:, 0], x[0, :0])[0], carry.sum()

        return grid, jax.vmap(lambda row: lax.scan(body, row, gains))(x.T), jnp.zeros((0, 2)).sum(0)

    rng = np.random.default_rng(0)
    check(fn, (floats(rng, 3, 11), floats(rng, 5), rng.random((3, 5)) < 0.5))


def test_rare_primitives_become_kernels():
    def fn(a, b):
        matrix = a @ a.T + jnp.eye(5)
        solved = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), b)
        return jnp.cumsum(a, 1), jnp.argsort(b), solved, jnp.linalg.solve(a, b)

    rng = np.random.default_rng(0)
    check(fn, (floats(rng, 5, 5), floats(rng, 5)), tolerance=1e-10)


def test_a_gradient_through_loops_and_indexing():
    def loss(x, index):
        total = lax.scan(lambda s, row: (jnp.tanh(s + row[index]), s), x[0, :3], x)[1].sum()
        return total + jnp.pad(x, 1)[::2].max()

    gradient = functools.partial(jax.value_and_grad(loss), index=np.array([3, 0, 3]))
    check(lambda x: gradient(x), (floats(np.random.default_rng(0), 6, 5),))
