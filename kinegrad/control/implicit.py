"""Derivatives of a solution, from the conditions that make it optimal (Amos et al., 2018).

Each knot's state is an unknown of its own, so unstable dynamics amplify nothing. The Hessian is
the Lagrangian's, with the curvature of the dynamics, the residuals and the constraints that
Gauss-Newton leaves out. A control on a limit is replaced by that limit, and an active inequality
counts as an equality.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from kinegrad.compiler import kernel
from kinegrad.compiler.api import partial_jvp
from kinegrad.control import damping, kkt, lagrangian
from kinegrad.control.ilqr import ILQR
from kinegrad.control.options import Solver
from kinegrad.control.problem import Guess, Problem, Solution, Status
from kinegrad.errors import UnsupportedError

# The exact Newton step may save this many times the tolerance, which Gauss-Newton's has met.
_SLACK = 100

Run = Callable[[Any, Solver, Guess, Array], tuple[Solution, Any]]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve(run: Run, problem: Any, solver: Solver, guess: Guess, rival: Array) -> Solution:
    """The solution from `run`, which also returns the `problem.physics` that it ended with."""
    return run(problem, solver, guess, rival)[0]


def _solve_tangent(run: Run, primals: Any, tangents: Any) -> tuple[Solution, Any]:
    if not isinstance(primals[1], ILQR):
        raise UnsupportedError(
            f"A plan from mpc.{type(primals[1]).__name__} is not differentiable. Pass its "
            "arguments through jax.lax.stop_gradient, and warm-start mpc.ILQR with it."
        )
    moving = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents)
    problem, solver, guess, rival = _differentiable_once(primals)
    found, physics = run(problem, solver, guess, rival)
    problem = dataclasses.replace(problem, physics=physics)
    pushed, sound = _push(problem, moving[0], found, solver)

    # What has no trusted derivative gets NaN, but only if some input moves.
    seen = _nan_unless_zero(jnp.concatenate([jnp.ravel(t) for t in jax.tree.leaves(moving)])).sum()

    def spoiled(condition: Any, x: Array, tangent: Any = 0.0) -> Any:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return zero_from_primal(x, symbolic_zeros=True)
        return tangent + _nan_unless_zero(jnp.broadcast_to(seen, x.shape), condition)

    known = (found.trajectory, found.score)
    trajectory, score = jax.tree.map(functools.partial(spoiled, ~sound), known, pushed)
    unknown = jax.tree.map(functools.partial(spoiled, True), found)
    return found, unknown._replace(trajectory=trajectory, score=score)


solve.defjvp(_solve_tangent, symbolic_zeros=True)


def _nan_unless_zero(tangent: Array, condition: Any = True) -> Array:
    """NaN where the tangent is not zero and the condition holds, else zero. Likewise in reverse.

    Multiplying by NaN would also spoil gradients that never use the result.
    """

    def gate(_: Any, x: Array) -> Array:
        return jnp.where(condition & (x != 0), jnp.nan, jnp.zeros_like(x))

    found: Array = jax.lax.custom_linear_solve(lambda x: x, tangent, gate, symmetric=True)
    return found


def _refuse_tangent(*_: Any) -> Any:
    raise UnsupportedError(
        "mpc.plan has first derivatives only. For a Hessian, take differences of its gradient."
    )


# A kernel, since JAX may lose the rule of a `custom_jvp`.
_same: Callable[[Any], Array] = kernel(lambda x: x, jvp=_refuse_tangent)


def _differentiable_once(tree: Any) -> Any:
    """`tree`, plus a zero that depends on all of it and raises if it is differentiated."""
    leaves, nesting = jax.tree.flatten(tree)
    real = [k for k, x in enumerate(leaves) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    zero = _same(sum(jnp.sum(0 * jnp.nan_to_num(leaves[k])) for k in real))
    for k in real:
        leaves[k] = leaves[k] + zero
    return jax.tree.unflatten(nesting, leaves)


def _limits(problem: Problem, found: Solution) -> Array:
    """(T, m): -1 where a control lies on its lower limit, 1 on its upper, else 0."""
    room = problem.room(found.trajectory)
    near = max(1e-7, 10 * np.finfo(room.low.dtype).eps) * problem.control_scale()
    return jnp.where(-room.low <= near, -1, jnp.where(room.high <= near, 1, 0))


def _costates(jacobian: Array, gradient: Array, gains: Array) -> Array:
    """(T, n): the multipliers of the dynamics. Feedback keeps their error from growing."""
    n = jacobian.shape[-1]

    def knot(costate: Array, inputs: Any) -> Any:
        f, own, gain = inputs
        q = own + f @ costate
        return q[:n] + q[n:] @ gain, costate

    known = (jacobian, gradient[:-1], gains)
    costates: Array = jax.lax.scan(knot, gradient[-1, :n], known, reverse=True)[1]
    return costates


def _push(problem: Problem, tangent: Any, found: Solution, solver: ILQR) -> tuple[Any, Array]:
    """The tangents of the trajectory and the score, and whether they can be trusted."""
    (horizon, m, n), duals, equalities = found.gains.shape, found.memory.duals, problem.equalities
    limits, zero = _limits(problem, found), jnp.zeros((horizon + 1, n + m))
    multipliers = lagrangian.multipliers_at(found.score.values, duals, equalities)
    active = equalities | (multipliers > 0)

    def parts(problem: Problem, changes: Array) -> tuple[Array, Array, Array]:
        _, score, gaps = problem.perturb(found.trajectory, limits, changes)
        return score.cost, gaps, jnp.where(active, score.values, 0.0)

    def conditions(problem: Problem, changes: Array, costates: Array) -> tuple[Array, ...]:
        """The Lagrangian's gradient, less the next costate; the gaps; the active constraints."""
        (cost, gaps, values), pull = jax.vjp(functools.partial(parts, problem), changes)
        return pull((jnp.ones_like(cost), costates, multipliers))[0], gaps, values

    def by_knot(fn: Callable[[Array], Any]) -> Any:
        """Knots do not interact, so one tangent moves the same coordinate of them all."""
        return jax.vmap(lambda unit: jax.jvp(fn, (zero,), (zero + unit,))[1], 0, 1)(jnp.eye(n + m))

    jacobian, slopes = by_knot(lambda changes: parts(problem, changes)[1:])
    gradient = conditions(problem, zero, jnp.zeros((horizon, n)))[0]
    costates = _costates(jacobian, gradient, found.gains)
    hessian = by_knot(lambda changes: conditions(problem, changes, costates)[0])
    eps = np.finfo(zero.dtype).eps
    factor = kkt.factor(jacobian, hessian, slopes, limits == 0, duals.penalty * eps**-0.15)

    # What is left of the gradient tells a smooth minimum from a kink, or from one not yet reached.
    left = gradient[:-1] + jnp.einsum("kzn,kn->kz", jacobian, costates)
    saving = jnp.einsum("ki,kij,kj->", left[:, n:], factor.inverse, left[:, n:]) / 2
    tolerance = jnp.where(found.memory.damping > damping.MOST, 0.0, solver.tolerance)
    size = jnp.abs(found.score.cost) + jnp.sum(jnp.abs(multipliers * found.score.values))
    stationary = saving <= _SLACK * (jnp.maximum(tolerance, 16 * eps) * size + eps**1.5)
    sound = (found.status == Status.CONVERGED) & stationary
    factor = jax.tree.map(lambda x: jnp.where(sound, x, 0.0), factor)

    if not jax.tree.leaves(tangent):
        return jax.tree.map(jnp.zeros_like, (found.trajectory, found.score)), sound
    shift = partial_jvp(lambda moved: conditions(moved, zero, costates), (problem,), (tangent,))
    changes = kkt.solve(factor, *shift)

    def outcome(problem: Problem, changes: Array) -> Any:
        return problem.perturb(found.trajectory, limits, changes)[:2]

    return partial_jvp(outcome, (problem, zero), (tangent, changes)), sound
