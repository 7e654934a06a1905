"""A kernel under each JAX transformation, against the same function without it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kinegrad.compiler import kernel
from kinegrad.compiler.api import partial_jvp, reads

P, X = np.array([0.3, 0.5, 0.7]), np.array([0.2, -0.4, 0.9])
XS = X * np.arange(1.0, 5)[:, None]


def cubic(a, p, x):
    return a + p * a**3 - x


def newton_step(a, p, x):
    return a - cubic(a, p, x) / (1 + 3 * p * a**2)


def converged(p, x):
    p, x = jax.lax.stop_gradient((p, x))  # a lost rule then shows as a wrong number
    return jax.lax.while_loop(
        lambda a: jnp.abs(cubic(a, p, x)).max() > 1e-14, lambda a: newton_step(a, p, x), x
    )


def unrolled(p, x):
    return jax.lax.fori_loop(0, 12, lambda _, a: newton_step(a, p, x), x)


def by_root(p, x):
    def divide(linear, y):
        return y / linear(jnp.ones_like(y))

    return jax.lax.custom_root(lambda a: cubic(a, p, x), converged(p, x), lambda _, a: a, divide)


def sparse_sum(p, xs):
    """Most iterations skip their branch, as in the loops over contact slots."""

    @jax.checkpoint
    def add(total, x):
        return jax.lax.cond(x[1] < -1, lambda: total + jnp.sin(p * x) * p, lambda: total), None

    return jax.lax.scan(add, p**2, xs)[0] @ p


def test_reverse_mode_through_skipped_branches_in_a_loop():
    batch = np.random.default_rng(0).normal(size=(9, 12, 3))
    found, expected = (
        jax.vmap(jax.grad(fn, (0, 1)), (None, 0))(P, batch)
        for fn in (kernel(sparse_sum), sparse_sum)
    )
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-13)


def implicit_rule(args, a, tangents):
    return -partial_jvp(cubic, (a, *args), (None, *tangents)) / (1 + 3 * args[0] * a**2)


def transformed(wrap, solve):
    @wrap
    def step(p, x, n):
        a = solve(p, jnp.sin(x) + x[::-1])
        return jax.lax.cond(a[0] > 0.5, lambda: a * p, lambda: a**2), n + 1, 2 * p

    def f(p, x):
        return step(p, x, 0)[0]

    def total(p, x):
        return f(p, x).sum()

    def scanned(f):
        return lambda p, x: jax.lax.scan(lambda x, _: (f(p, x), x), x, length=3)[1].sum()

    def sharded(f, check):
        mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
        specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P("d")}
        batch = jax.vmap(f, (None, 0))
        return jax.shard_map(batch, mesh=mesh, check_vma=check and wrap is kernel, **specs)

    outer, both = scanned(f), (0, 1)
    inner = wrap(outer)
    return {
        "eager": lambda: step(P, X, 0),
        "grad": lambda: jax.grad(total, both)(P, X),
        "symbolic zero": lambda: jax.grad(lambda x: step(P, x, 0)[2].sum())(X),
        "grad of vmap": lambda: jax.grad(lambda p: jax.vmap(total, (None, 1))(p, XS.T).sum())(P),
        "vmap of vmap": lambda: jax.vmap(jax.vmap(f, (None, 0)), (0, None))(XS[:3] ** 2, XS),
        "vmap of jacfwd": lambda: jax.vmap(jax.jacfwd(f, both), (None, 0))(P, XS),
        "vmap of jacrev": lambda: jax.vmap(jax.jacrev(f, both), (None, 0))(P, XS),
        "vmap inside": lambda: wrap(jax.vmap(jax.jacfwd(f), (None, 0)))(P, XS),
        "linearize": lambda: jax.linearize(f, P, X)[1](X, P),
        "checkpoint": lambda: jax.grad(scanned(jax.checkpoint(f)), both)(P, X),
        "hessian, scan outside": lambda: jax.hessian(outer, both)(P, X),
        "hessian, scan inside": lambda: jax.hessian(inner, both)(P, X),
        "reverse twice, scan outside": lambda: jax.jacrev(jax.grad(outer))(P, X),
        "reverse twice, scan inside": lambda: jax.jacrev(jax.grad(inner))(P, X),
        "shard_map": lambda: sharded(f, True)(P, XS),
        "grad of shard_map": lambda: jax.grad(lambda p: sharded(outer, True)(p, XS).sum())(P),
        "unchecked shard_map": lambda: jax.grad(lambda p: sharded(outer, False)(p, XS).sum())(P),
    }


PLAIN = transformed(jax.jit, unrolled)
KERNELS = [transformed(kernel, s) for s in (by_root, kernel(converged, jvp=implicit_rule))]


@pytest.mark.parametrize("name", PLAIN)
def test_implicit_solve_in_a_kernel_equals_unrolled_jax(name):
    expected = jax.jit(PLAIN[name])()
    for cases in KERNELS:
        found = jax.jit(cases[name])()
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-10, 1e-12), found, expected)


def test_eager_derivatives_and_disabled_jit():
    f = kernel(lambda x: jnp.sum(jnp.sin(x) * x))
    np.testing.assert_allclose(jax.grad(f)(X), np.sin(X) + X * np.cos(X))
    with jax.disable_jit():
        np.testing.assert_allclose(jax.grad(f)(X), np.sin(X) + X * np.cos(X))


def test_a_result_that_the_batch_does_not_reach_stays_unbatched():
    f = kernel(lambda p, x: (p * x, 2 * p))
    _, doubled = jax.vmap(f, (None, 0), (0, None))(P, XS)
    np.testing.assert_array_equal(doubled, 2 * P)


def test_closing_over_a_traced_value():
    def f(p):
        return kernel(lambda x: jnp.sum(p * x**2))(X)

    np.testing.assert_allclose(jax.grad(f)(P), X**2)
    np.testing.assert_allclose(jax.vmap(f)(XS), XS @ X**2)


def test_a_reverse_rule_of_the_user_is_followed():
    @jax.custom_vjp
    def halved_slope(x):
        return x

    halved_slope.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))
    np.testing.assert_allclose(jax.grad(kernel(lambda x: jnp.sum(halved_slope(x) ** 2)))(X), X)


def test_a_rule_survives_the_pruning_of_a_result_that_it_reads():
    def rule(args, result, tangents):
        return result[1] * tangents[0], -result[0] * tangents[0]

    wave = kernel(lambda x: (jnp.sin(x), jnp.cos(x)), jvp=rule)
    sine = jax.vmap(jax.jit(lambda x: wave(x)[0]))
    np.testing.assert_allclose(jax.hessian(lambda x: sine(x).sum())(X), np.diag(-np.sin(X)))


def test_empty_batches_and_arrays():
    f = kernel(lambda x, nothing: (x.sum() + nothing.sum(), nothing))
    total, nothing = jax.vmap(f)(np.ones((0, 3)), np.ones((0, 0)))
    assert (total.shape, nothing.shape) == ((0,), (0, 0))
    np.testing.assert_array_equal(jax.vmap(f)(np.ones((2, 3)), np.ones((2, 0)))[0], [3, 3])


def test_reads_sees_through_kernels_and_loops():
    def f(args):
        a, _ = kernel(lambda a, b: (2 * a, a + b))(args["a"], args["b"])
        return jax.lax.scan(lambda c, _: ((c[1], c[0]), None), (a, args["c"]), length=2)[0][0]

    assert reads(f, {"a": 1.0, "b": 1.0, "c": 1.0}) == ({"a": True, "b": False, "c": True},)
