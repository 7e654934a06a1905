"""Reaction forces: the part of a static load that equalities, limits and contacts bear."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.constraint import equalities
from kinegrad.dynamics.constraint.rows import constraint_rows
from kinegrad.dynamics.forward import configuration_of
from kinegrad.dynamics.model.enums import Disable
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.queries import floating_base
from kinegrad.dynamics.smooth.kinematics import Kinematics
from kinegrad.numerics.arrays import rows
from kinegrad.numerics.linalg import dense_spd_solve, dot

_NEAR_LIMIT = 0.01  # a limit counts within this part of its range, or of 1 m or rad if less
_ACTIVE_SET_ITERATIONS = 3  # each releases the contacts and limits that would pull


def penalty_ratio(like: Array) -> float:
    """The stiffness of a lock per unit of inertia, which is as high as rounding allows."""
    return float(np.finfo(like.dtype).eps ** -0.5)


def equality_stiffness(model: Model, state: State, mass: Array) -> Array | None:
    """(nv, nv): springs on the active equalities, each as stiff as the inertia that it moves."""
    s = model.structure
    violations = equalities.violations(model, configuration_of(state), jnp.zeros(s.nv))
    if not violations or not s.enabled(Disable.CONSTRAINT | Disable.EQUALITY):
        return None
    jacobian = jnp.concatenate([kind.jacobian for kind in violations])
    invweight = jnp.concatenate([kind.invweight for kind in violations])
    active = rows(state.eq_active, np.concatenate([kind.equality for kind in violations]))
    # A planar linkage has a row that is nearly zero. The floor `invweight` keeps its spring soft.
    inverse_inertia = jnp.maximum(dot(jacobian, dense_spd_solve(mass, jacobian.T).T), invweight)
    return _spring_matrix(jacobian, jnp.where(active & (invweight > 0), inverse_inertia, 0.0))


def _spring_matrix(jacobian: Array, inverse_inertia: Array) -> Array:
    """J' diag(1 / inverse_inertia) J, leaving out the rows that cannot move."""
    can_move = inverse_inertia > 0
    return (
        jacobian.T * jnp.where(can_move, 1 / jnp.where(can_move, inverse_inertia, 1.0), 0.0)
    ) @ jacobian


def _passive_limits(s: Structure) -> np.ndarray:
    """(njnt,): the limited joints that have no actuator of their own."""
    passive: np.ndarray = s.jnt_limited & ~s.dof_actuators[s.jnt_dofadr].any(1)
    return passive


def _may_rest_on_limits(s: Structure) -> bool:
    limited = _passive_limits(s).any() or s.tendon_limited.any()
    enabled = s.enabled(Disable.CONSTRAINT | Disable.LIMIT)
    return bool(limited) and enabled and not floating_base.is_fully_driven(s)


def _near_limits(model: Model, state: State) -> tuple[Array, Array]:
    """Which limits are reached or nearly so, and their Jacobians, laid out as for contacts."""
    s = model.structure

    def extra_margin(ranges: Array) -> Array:
        return _NEAR_LIMIT * jnp.minimum(ranges[:, 1] - ranges[:, 0], 1.0)

    with_margins = dataclasses.replace(
        model,
        structure=dataclasses.replace(s, tables={**s.tables, "jnt_limited": _passive_limits(s)}),
        jnt_margin=model.jnt_margin + extra_margin(model.jnt_range),
        tendon_margin=model.tendon_margin + extra_margin(model.tendon_range),
    )
    limits = constraint_rows(
        with_margins, configuration_of(state), jnp.zeros(s.nv), state.eq_active
    ).limits
    inward = jnp.where(limits.high > 0, 1.0, -1.0)[:, None] * limits.jacobian
    inverse_inertia = inward**2 @ model.dof_invweight0
    return limits.low < limits.high, (inward / jnp.sqrt(inverse_inertia + 1e-12)[:, None])[:, None]


def unilateral_load(
    model: Model, state: State, kin: Kinematics, mass: Array, moment: Array, load: Array
) -> Any:
    """(nv,): the part of `load` (nv,) that contacts and limits bear, and the actuators cannot.

    This is a penalty method with an active set. The actuators, with moment arms `moment` (nu, nv),
    lock their joints, and the model settles on stiff springs at whatever touches or nearly touches.
    Springs that would pull are released.
    `mass` (nv, nv) includes the locks of the equalities.
    """
    s = model.structure
    kinds = (
        [floating_base.support_contacts(model, kin)] if floating_base.may_need_support(s) else []
    )
    kinds += [_near_limits(model, state)] if _may_rest_on_limits(s) else []
    if not kinds:
        return 0.0
    near, jacobians = zip(*kinds, strict=True)

    # The locks are far stiffer than the springs, and the springs far stiffer than the inertia.
    stiffness = penalty_ratio(load) ** 0.5
    locked = mass + penalty_ratio(load) * _spring_matrix(moment, moment**2 @ model.dof_invweight0)

    def add(total: Array, slot: tuple[Array, Array]) -> Any:
        is_active, jacobian = slot
        return jax.lax.cond(is_active, lambda: total + jacobian.T @ jacobian, lambda: total), None

    def settle(carry: Any, _: None) -> Any:
        springs = jnp.zeros_like(mass)
        for kind in zip(carry[0], jacobians, strict=True):
            springs = jax.lax.scan(add, springs, kind)[0]
        deflection = dense_spd_solve(locked + stiffness * springs, load)
        active = tuple(n & (j[:, 0] @ deflection > 0) for n, j in zip(near, jacobians, strict=True))
        return (active, stiffness * springs @ deflection), None

    (_, reaction), _ = jax.lax.scan(
        settle, (near, jnp.zeros_like(load)), length=_ACTIVE_SET_ITERATIONS
    )
    return reaction
