"""How much memory, copying and code a program needs."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from kinegrad.compiler.cpu import machine
from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.program import ArrayType
from kinegrad.compiler.frontend.translation import to_program
from kinegrad.compiler.programs import driver
from kinegrad.compiler.programs.codegen import ProgramGenerator

N = 100_000


def generated(fn, size=N):
    """The generator of `fn` of one vector, and the lines of its modules."""
    jaxpr = jax.make_jaxpr(fn)(np.zeros(size))
    types = ([ArrayType(x.shape, x.dtype) for x in xs] for xs in (jaxpr.in_avals, jaxpr.out_avals))
    build = mock.Mock(target=machine.host(), symbol=str)
    with mock.patch.object(
        ProgramGenerator, "finish", autospec=True, side_effect=ProgramGenerator.finish
    ) as finish:
        driver.generate(to_program(jaxpr), next(types), [True], next(types), build)
    return finish.call_args.args[0], sum(x.args[0].count("\n") for x in build.add.call_args_list)


def test_a_chain_of_arrays_takes_the_memory_of_two():
    def fn(x):
        for k in range(20):
            x = x * x[k]
        return x

    assert generated(fn)[0].layout.size < 2.1 * 8 * N


def test_nested_loops_and_branches_update_the_result_in_place():
    def fn(x):
        def sweep(_, y):
            def update(k, z):
                return lax.cond(z[k] > 0, lambda: z.at[k + 1].add(z[k]), lambda: z)

            return lax.fori_loop(0, 9, update, y)

        return lax.fori_loop(0, x[0].astype(int), sweep, x + 1)

    generator = generated(fn)[0]
    assert generator.layout.size < 1000
    assert sum(step.target.size == N for step in generator.calls) == 1


def test_a_carried_array_that_nothing_reads_is_not_computed():
    def fn(x):
        return lax.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, jnp.sin(s[1])), (x[0], x))[0]

    assert all(step.target.size == 1 for step in generated(fn)[0].calls)


def test_the_code_does_not_grow_with_the_arrays():
    def fn(x):
        rows = jnp.concatenate([x, -x]).reshape(-1, 10)
        return rows[rows[:, 0].astype(int)].sum(0), (rows @ x[:10]).argmax()

    assert generated(fn, 100)[1] == generated(fn)[1]


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x.reshape(100, -1) @ x.reshape(-1, 100), "dense product"),
        (jnp.cumsum, "large"),
        (lambda x: jnp.outer(x, x).max(), "bytes"),
    ],
)
def test_what_suits_xla_is_declined(fn, reason):
    with pytest.raises(NotCompilableError, match=reason):
        generated(fn)
