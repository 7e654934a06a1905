"""Seeded random JAX programs on vectors of four floats."""

import jax
import jax.numpy as jnp
import numpy as np

from kinegrad.compiler.api import unread

N = 4


def place(x):
    """An index that depends on the data, and is sometimes out of range."""
    return jnp.clip(jnp.nan_to_num(x * 1.7 + 1.3), -6, 6).astype(jnp.int32)


# Nothing here multiplies by a constant zero, which the compiler folds even against a NaN.
STRAIGHT = [
    lambda a, b: a + b,
    lambda a, b: a - 0.7 * b,
    lambda a, b: -a * b,
    lambda a, b: a / (1.5 + b * b),
    lambda a, b: jnp.maximum(a, b) - jnp.minimum(a, 0.3),
    lambda a, b: jnp.sin(a) + jnp.cos(b),
    lambda a, b: jnp.sqrt(jnp.abs(a) + 0.5) * jnp.tanh(b),
    lambda a, b: jnp.exp(-a * a) + jnp.log1p(b * b),
    lambda a, b: jnp.where(a > b, a, 2 * b),
    lambda a, b: jnp.where(jnp.isfinite(a) & ~jnp.isnan(b), a, 0.25),
    lambda a, b: jnp.roll(a, 1) + b[::-1],
    lambda a, b: jnp.outer(a, b) @ jnp.cos(a) / 4,
    lambda a, b: jnp.cumsum(a) / 2 - jnp.sum(b) / 3,
    lambda a, b: jnp.concatenate([a[2:], b[:2]]),
    lambda a, b: a[place(b)],
    lambda a, b: a.at[place(b[0])].set(b[1]),
    lambda a, b: a.at[place(b)].add(b),
    lambda a, b: jax.lax.dynamic_update_slice(a, b[:2], (place(b[3]),)),
    lambda a, b: jnp.sort(a) + b[jnp.argmax(a)],
]


def _cond(first, second):
    return lambda a, b: jax.lax.cond(a[0] > b[1] + 0.01, first, second, a, b)


def _switch(first, second):
    return lambda a, b: jax.lax.switch(place(a[2]), [first, lambda a, b: b, second], a, b)


def _scan(first, second, reverse=False):
    def run(a, b):
        def body(carry, x):
            return (carry[1], jnp.sin(first(carry[0], x))), second(carry[1], b)

        (c, d), ys = jax.lax.scan(body, (a, b), jnp.stack([a, b, a - b]), reverse=reverse)
        return c + d + ys[0] - ys[2]

    return run


def _while(first, second):
    def run(a, b):
        def body(carry):
            return carry[0] + 1, jnp.sin(first(carry[1], second(a, b)))

        return jax.lax.while_loop(lambda c: c[0] < place(b[2]), body, (jnp.int32(0), a))[1]

    return run


def _skipping(first, second):
    """Nested branches that may leave a loop's values alone, which are then written in place."""

    def run(a, b):
        def change(carry, x):
            kept = jax.lax.cond(x[1] > 0, lambda: carry[0], lambda: jnp.sin(first(carry[1], x)))
            return kept, jnp.sin(second(carry[1], carry[0]))

        def body(carry, x):
            row = jax.lax.cond(x[2] > 0, lambda: second(x, carry[0]), lambda: unread(x))
            return jax.lax.cond(x[0] > -0.3, change, lambda c, _: c, carry, x), row

        xs = jnp.stack([a, b, a - b, b - a])
        (c, d), rows = jax.lax.scan(body, (a, b), xs)
        return c + d + jnp.where(xs[:, 2:3] > 0, rows, 0).sum(0)

    return run


def _scatter_rows(a, b):
    def add(total, x):
        return total.at[place(x)].add(jnp.outer(a, b)[:3] + x, mode="drop"), None

    return jax.lax.scan(add, jnp.ones((3, 3, N), a.dtype), b)[0].sum((0, 1)) / 9


STRAIGHT.append(_scatter_rows)
CONTROL = [_skipping, _cond, _switch, _scan, lambda f, g: _scan(f, g, reverse=True), _while]


def random_program(rng, depth=2, length=4):
    """A function of two vectors, in which each operation reads any two earlier values."""
    operations = []
    for k in range(length):
        if depth and rng.random() < 0.5:
            parts = [random_program(rng, depth - 1, 2) for _ in range(2)]
            operation = CONTROL[rng.integers(len(CONTROL))](*parts)
        else:
            operation = STRAIGHT[rng.integers(len(STRAIGHT))]
        operations.append((operation, *rng.permutation([k + 1, rng.integers(k + 1)])))

    def program(a, b):
        values = [a, b]
        for operation, i, j in operations:
            values.append(operation(values[i], values[j]))
        return values[-1]

    return program


def random_rows(rng, count, dtype):
    """Normal numbers, with a NaN or an infinity in about a quarter of the rows."""
    rows = rng.normal(size=(count, N))
    spoilt = rng.random(rows.shape) < 0.07
    return np.where(spoilt, rng.choice([np.nan, np.inf, -np.inf], rows.shape), rows).astype(dtype)
