"""The constraint and contact solver: Newton's method on MuJoCo's convex problem (Todorov 2014).

The acceleration minimises a cost: the Gauss term `qacc @ mass @ qacc / 2 - qacc @ force`, plus the
cost of each constraint, whose gradient is minus its force. The cost is piecewise quadratic, except
where an elliptic cone slides, and its Hessian is M + J' D J.

Each iteration replaces every constraint's force by a linear model (`linearization.py`), and solves
the linear system. The first iterations are primal-dual, and take full steps. They nearly always
end the solve, but they can cycle. The later ones are primal with a line search, as MuJoCo's are,
which always converges.

Unlike MuJoCo's solver this has no tolerance. It ends when the models that gave an acceleration are
right there to rounding error, because `derivatives.py` differentiates the optimality condition,
which must therefore hold. Nothing here is differentiated.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.constraint import contact_response, line_search
from kinegrad.dynamics.constraint.contact_response import SolverContacts
from kinegrad.dynamics.constraint.line_search import ContactLine
from kinegrad.dynamics.constraint.linearization import RowModel, Stage, relinearize_rows
from kinegrad.dynamics.constraint.rows import ConstraintRows, RowGroups
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Kinematics
from kinegrad.numerics.linalg import dense_spd_solve, dot, spd_solve

_PRIMAL_DUAL_ITERATIONS = 10
_MAX_ITERATIONS = 200  # a guard against rounding: solves end long before it


class _Problem(NamedTuple):
    s: Structure
    kin: Kinematics
    mass: Array
    force: Array
    constraints: RowGroups
    contacts: SolverContacts | None
    guess: Array


class _Models(NamedTuple):
    friction: RowModel
    limits: RowModel
    contacts: Any  # as `contact_response.blank_models`, or None


class _Step(NamedTuple):
    qacc: Array  # where it ends
    is_full: Any  # whether `qacc` solves the linear system
    is_last: Any  # whether the line search has found `qacc` to be the solution


def _row_terms(rows: ConstraintRows, model: RowModel, qacc: Array) -> tuple[Array, Array]:
    """The Hessian and the joint force."""
    jacobian = rows.jacobian
    return (jacobian.T * model.efc_d) @ jacobian, model.force(rows, qacc) @ jacobian


def _relinearize(
    p: _Problem, last: _Models, qacc: Array, stage: Stage
) -> tuple[_Models, Array, Array, Array]:
    """The next models, whether any of the `last` was wrong, and M + J' D J and J' f of the rows."""
    equalities, friction, limits = p.constraints
    hessian, force, wrong = p.mass, jnp.zeros_like(qacc), jnp.array(False)
    if len(equalities.low):  # their model never changes, so their Hessian is computed once
        zeros = jnp.zeros_like(equalities.low)
        of_rows, force = _row_terms(equalities, RowModel(zeros, equalities.active_d(zeros)), qacc)
        hessian += of_rows

    def add(rows: ConstraintRows, model: RowModel, *totals: Array) -> Any:
        model, is_wrong = relinearize_rows(p.s, rows, model, qacc, p.guess, stage)
        terms = (*_row_terms(rows, model, qacc), is_wrong)
        return model, *map(jnp.add, totals, terms)

    of_friction, of_limits, of_contacts = last
    if len(friction.low):
        of_friction, hessian, force, wrong = add(friction, of_friction, hessian, force, wrong)
    if len(limits.low):
        same = of_limits, hessian, force, wrong
        of_limits, hessian, force, wrong = jax.lax.cond(
            limits.any_active(), lambda: add(limits, *same), lambda: same
        )
    if p.contacts is not None:
        of_contacts, is_wrong = contact_response.relinearize(
            p.s, p.kin, p.contacts, of_contacts, qacc, stage
        )
        wrong |= is_wrong
    return _Models(of_friction, of_limits, of_contacts), wrong, hessian, force


def _direction(p: _Problem, models: Array, hessian: Array, force: Array) -> tuple[Array, Array]:
    """Newton's direction and squared decrement, from the Hessian and force without contacts."""
    contacts = p.contacts
    if contacts is not None:
        hessian, force = contact_response.add_anchored(p.s, p.kin, contacts, models, hessian, force)

    def sparse() -> tuple[Array, Array]:
        if contacts is None:
            direction = spd_solve(hessian, force)
        else:
            direction = contact_response.sparse_solve(p.s, hessian, force)
        return direction, dot(direction, force)

    if contacts is None or contacts.coupled is None:
        return sparse()

    def coupled() -> tuple[Array, Array]:
        matrix, total = contact_response.add_coupled(p.s, contacts, models, hessian, force)
        direction = dense_spd_solve(matrix, total)
        return direction, dot(direction, total)

    result: tuple[Array, Array] = jax.lax.cond(contacts.coupled.length > 0, coupled, sparse)
    return result


def _searched_step(
    p: _Problem, models: Array, qacc: Array, inertial: Array, direction: Array, decrement: Array
) -> _Step:
    line = None
    if p.contacts is not None:
        start, _ = contact_response.split_model(p.s, models)
        rate = contact_response.jacobian_product(p.s, p.kin, p.contacts, direction)
        line = ContactLine(p.contacts.filled, p.contacts.slots.cone, start, rate)
    below_diagonal = jnp.tril(p.mass, -1) @ direction
    curvature = dot(direction, 2 * below_diagonal + jnp.diagonal(p.mass) * direction)
    gauss = dot(direction, inertial - p.force), curvature
    cost_scale = dot(qacc, inertial) + jnp.abs(dot(qacc, p.force))
    derivatives = line_search.line_derivatives(p.s, p.constraints, line, qacc, direction, *gauss)
    alpha, nonlinear = line_search.step_length(derivatives, decrement, cost_scale)
    return _Step(qacc + alpha * direction, alpha == 1, ~nonlinear)


def solve(
    s: Structure,
    kin: Kinematics,
    mass: Array,
    force: Array,
    constraints: RowGroups,
    contacts: SolverContacts | None,
    guess: Array,
) -> tuple[Array, Array]:
    """The constrained acceleration (nv,) under the smooth `force` less the bias, and M times it.

    The solve is quickest if `guess` is the acceleration of the time step before.
    """
    p = _Problem(s, kin, mass, force, constraints, contacts, guess)

    def iterate(carry: Any) -> Any:
        _, iteration, step, models, _ = carry
        qacc, inertial = step.qacc, mass @ step.qacc
        is_primal = iteration >= _PRIMAL_DUAL_ITERATIONS
        stage = Stage(iteration == 0, (iteration > 0) & ~is_primal)
        models, wrong, hessian, row_force = _relinearize(p, models, qacc, stage)

        def newton_step() -> Any:
            net_force = force - inertial + row_force
            direction, decrement = _direction(p, models.contacts, hessian, net_force)
            return jax.lax.cond(
                is_primal,
                lambda: _searched_step(p, models.contacts, qacc, inertial, direction, decrement),
                lambda: _Step(qacc + direction, True, False),
            )

        running = (wrong | ~step.is_full) & ~step.is_last & (iteration < _MAX_ITERATIONS)
        step = jax.lax.cond(running, newton_step, lambda: step)
        return running, iteration + 1, step, models, inertial

    friction, limits = (RowModel(*[jnp.zeros_like(rows.low)] * 2) for rows in constraints[1:])
    of_contacts = None if contacts is None else contact_response.blank_models(s, contacts)
    blank = _Models(friction, limits, of_contacts)
    first = _Step(guess, np.False_, np.False_)
    start = np.True_, np.int32(0), first, blank, jnp.zeros_like(guess)
    _, _, step, _, inertial = jax.lax.while_loop(lambda carry: carry[0], iterate, start)
    return step.qacc, inertial
