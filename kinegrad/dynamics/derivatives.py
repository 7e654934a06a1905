"""The derivative of forward dynamics, by the implicit function theorem.

This differentiates the equations of `forward.py` at their solution, never the solver's iterations.
With H = M - dc/dqacc, the Hessian of the constraint solver's cost, the first equation gives

    H d(qacc) = d(f - M qacc) + dc,        with qacc held fixed on the right.

RNEA computes the residual f - M qacc in O(n), so the mass matrix is never differentiated.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.compiler.api import library_kernel, partial_jvp
from kinegrad.dynamics.collision import capacity
from kinegrad.dynamics.collision.keys import is_filled
from kinegrad.dynamics.constraint import contact_response, contact_slots
from kinegrad.dynamics.constraint.rows import constraint_rows
from kinegrad.dynamics.forward import Accelerations, configuration_of, smooth_dynamics, solution_at
from kinegrad.dynamics.islands import motion
from kinegrad.dynamics.model import mechanisms
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth import implicit_damping
from kinegrad.dynamics.smooth.mass_matrix import crba
from kinegrad.dynamics.smooth.rnea import mass_times
from kinegrad.numerics.linalg import spd_solve


def _implicit_jvp(args: Any, solution: Accelerations, tangents: Any) -> tuple[Array, Array, None]:
    """The tangents of `qacc` and `qacc_damped`. The keys of the contacts have none."""
    (model, state, _), (d_model, d_state, _) = args, tangents
    s, (qacc, qacc_damped, keys) = model.structure, solution
    bodies, _, damping = smooth_dynamics(model, state, qacc_damped)
    d_bodies, d_damped_residual, d_damping = partial_jvp(
        smooth_dynamics, (model, state, qacc_damped), (d_model, d_state, None)
    )
    mass = crba(model, bodies)
    constraints = constraint_rows(model, configuration_of(state), state.qvel, state.eq_active)

    d_residual = d_damped_residual  # becomes the tangent of f - M qacc, with qacc held fixed
    if not implicit_damping.is_explicit(s):
        primals = (model, bodies, qacc - qacc_damped)
        d_residual -= partial_jvp(mass_times, primals, (d_model, d_bodies, None))

    def constrained() -> tuple[Array, Array]:
        """The tangents of qacc and of the constraint force."""
        d_force_at_fixed_qacc: Array = partial_jvp(
            lambda *args: constraint_rows(*args).joint_force(qacc),
            (model, configuration_of(state), state.qvel, state.eq_active),
            (d_model, configuration_of(d_state), d_state.qvel, None),
        )
        hessian = mass + constraints.hessian(qacc)
        if len(keys):
            inputs = (model, bodies.kin, state.qvel, qacc, keys)
            d_inputs = (d_model, d_bodies.kin, d_state.qvel, None, None)
            d_force_at_fixed_qacc += partial_jvp(contact_slots.joint_force, inputs, d_inputs)
            rhs = d_residual + d_force_at_fixed_qacc
            d_qacc = contact_response.hessian_at(*inputs).solve(hessian, rhs)
        else:
            d_qacc = spd_solve(hessian, d_residual + d_force_at_fixed_qacc)
        return d_qacc, mass @ d_qacc - d_residual

    # A friction loss of zero engages no constraint, but the motion still has a derivative in it.
    friction_varies = d_model.dof_frictionloss is not None or (
        s.ntendon > 0 and d_model.tendon_frictionloss is not None
    )
    engaged = constraints.any_active() | jnp.any(is_filled(keys[:1])) | friction_varies
    d_qacc, d_constraint = jax.lax.cond(
        engaged, constrained, lambda: (spd_solve(mass, d_residual), jnp.zeros_like(qacc))
    )
    d_qacc, d_constraint = (capacity.propagate_overflow(s, qacc, x) for x in (d_qacc, d_constraint))
    if implicit_damping.is_explicit(s):
        return d_qacc, d_qacc, None
    d_force = d_damped_residual + d_constraint - d_damping @ qacc_damped
    return d_qacc, implicit_damping.solve(s, mass + damping, d_force), None


def _split_jvp(args: Any, solution: Accelerations, tangents: Any) -> Any:
    """`_implicit_jvp` for a scene of many mechanisms."""
    (model, state, _), (qacc, qacc_damped, keys) = args, solution
    if len(keys):
        return *motion.tangents(smooth_dynamics, model, state, qacc, keys, tangents[:2]), None

    def replay(model: Model, state: State, qacc: Array, qacc_damped: Array) -> Any:
        no_keys = jnp.zeros(keys.shape, keys.dtype)
        return with_implicit_derivative(model, state, (qacc, qacc_damped, no_keys))[:2]

    def replay_each(model: Model, state: State) -> Any:
        return mechanisms.map_dofs(replay, model, state, ("dof", qacc), ("dof", qacc_damped))

    return *partial_jvp(replay_each, args[:2], tangents[:2]), None


def _is_softened(s: Structure) -> bool:
    return s.derivative_softening is not None and len(s.contact_pairs) > 0


def differentiated_problem(
    model: Model, state: State, solution: Accelerations
) -> tuple[Model, Accelerations]:
    """The model whose derivatives are taken, and its solution. Only a `Softening` changes them."""
    s = model.structure
    if s.softening is None or not _is_softened(s):
        return model, solution
    softening = dataclasses.replace(s.softening, derivatives_only=False)
    model = dataclasses.replace(model, structure=dataclasses.replace(s, softening=softening))
    warm_started = dataclasses.replace(state, qacc_warmstart=solution[0])
    return model, solution_at(*jax.lax.stop_gradient((model, warm_started)))


def _softened_jvp(args: Any, solution: Accelerations, tangents: Any) -> Any:
    """The tangents of the softened model, at its own solution, in place of the exact ones."""

    def softened(model: Model, state: State) -> tuple[Array, ...]:
        soft_model, soft_solution = differentiated_problem(model, state, solution)
        return with_implicit_derivative(soft_model, state, soft_solution)[:2]

    return *partial_jvp(softened, args[:2], tangents[:2]), None


def _solution_jvp(args: Any, solution: Accelerations, tangents: Any) -> Any:
    s = args[0].structure
    exact = _split_jvp if mechanisms.is_split(s) else _implicit_jvp
    return (_softened_jvp if _is_softened(s) else exact)(args, solution, tangents)


def _identity(model: Model, state: State, solution: Accelerations) -> Accelerations:
    return solution


# Takes a model, a state and their `accelerations`. It returns the last unchanged, but with the
# derivative in the first two that such a solution has.
with_implicit_derivative = library_kernel(_identity, jvp=_solution_jvp)
