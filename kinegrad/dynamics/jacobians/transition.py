"""The Jacobians A and B of a semi-implicit Euler step, from that of its acceleration."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics import derivatives, integrators
from kinegrad.dynamics.constraint import noslip
from kinegrad.dynamics.forward import Accelerations
from kinegrad.dynamics.jacobians.accelerations import acceleration_jacobian
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics import loops

_MAX_DOFS = 96  # the dense products cost the cube of this
_MAX_TREES = 8  # with more, dense matrices are mostly zeros


def is_supported(s: Structure) -> bool:
    """Whether `transition_jacobian` suits this model."""
    trees = len(np.unique(s.body_rootid[s.dof_bodyid]))
    is_plain = not (s.has_stages or noslip.is_used(s) or s.sensor_delayed.any())
    return is_plain and 0 < s.nv <= _MAX_DOFS and trees <= _MAX_TREES


def transition_jacobian(model: Model, state: State, solution: Accelerations) -> Array:
    """[A B] transposed, for the step that has this solution."""
    s, (qacc, qacc_damped, keys) = model.structure, solution
    # Whatever spoils the solution, such as an overflow or a changed pin, spoils its derivative.
    model = dataclasses.replace(model, pins_intact=jnp.array(True))
    validity = jnp.where(jnp.isnan(qacc_damped[0]), jnp.nan, 1.0)
    soft_model, soft_solution = derivatives.differentiated_problem(model, state, solution)
    d_accelerations = acceleration_jacobian(soft_model, state, soft_solution)
    nominal = integrators.euler_step(model, state, solution)

    def deviation(perturbation: Array, acceleration: Array) -> Array:
        d_state, d_ctrl = jnp.split(perturbation, [len(perturbation) - s.nu])
        start = dataclasses.replace(manifold.move(s, state, d_state), ctrl=state.ctrl + d_ctrl)
        reached = integrators.euler_step(model, start, (qacc, acceleration, keys))
        return manifold.difference(s, reached, nominal)

    def column(direction: Array, d_acceleration: Array) -> Array:
        primals = jnp.zeros_like(direction), qacc_damped
        tangent: Array = jax.jvp(deviation, primals, (direction, validity * d_acceleration))[1]
        return tangent

    return loops.map_rows(column, jnp.eye(len(d_accelerations)), d_accelerations)
