"""What `max_speed` means for each dof, and the constraint through which a solver sees it.

The limit itself is enforced by `transcription.speed_filter`, on every rollout. The constraint lies
a little inside it, so that a solver feels the limit before the filter acts, and so that a converged
plan is a smooth optimum that the filter leaves alone.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.control.constraints.library import SpeedBounds
from kinegrad.control.constraints.terms import Constraint
from kinegrad.dynamics.model.enums import BiasType, DynType, EqType, JointType, TrnType, WrapType
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.actuation.actuators import is_enabled
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.jax_shims import is_tracer

_PLANNED_SHARE = 0.98  # of a limit
_CURVATURE_BAND = 5e-4  # of a limit. With none, or ten times more, iLQR converges far later.
_LEAST_LIMIT = 1e-3  # [m/s, rad/s]: stands for a `speed_bounds` of zero


def _moved_by(s: Structure) -> np.ndarray:
    """[dof, actuator]: whether the actuator exerts a force on the dof."""

    def between(bodies: np.ndarray) -> Any:
        moves = s.topology.moves[bodies]
        return moves.any(0) & ~(moves.all(0) & (len(bodies) > 1))

    table = s.dof_actuators.copy()
    for k, (kind, ids) in enumerate(zip(s.actuator_trntype, s.actuator_trnid, strict=True)):
        if kind == TrnType.SITE:
            table[:, k] = between(s.site_bodyid[ids[ids >= 0]])
        elif kind == TrnType.TENDON:
            on_path = s.wrap_tendon == ids[0]
            joints, sites = (
                s.wrap_objid[on_path & (s.wrap_type == wrap)]
                for wrap in (WrapType.JOINT, WrapType.SITE)
            )
            table[:, k] = np.isin(s.dof_jntid, joints) | between(s.site_bodyid[sites])
    return table


def _is_free(s: Structure) -> np.ndarray:
    free: np.ndarray = s.jnt_type[s.dof_jntid] == JointType.FREE
    return free


def _joints_of(s: Structure, actuators: np.ndarray) -> np.ndarray:
    """(nv,): the joints that these actuators move, and those that mimic them."""
    moved: np.ndarray = _moved_by(s)[:, actuators & is_enabled(s)].any(1) & ~_is_free(s)
    couples = (s.eq_type == EqType.JOINT) & s.eq_active0.astype(bool) & (s.eq_obj2id >= 0)
    pairs = s.jnt_dofadr[np.stack([s.eq_obj1id, s.eq_obj2id], 1)[couples]]
    for _ in pairs:
        moved[pairs[moved[pairs].any(1)]] = True
    return moved


@functools.lru_cache(32)
def driven_dofs(s: Structure) -> np.ndarray:
    """(nv,): the joints that a control accelerates at once."""
    return _joints_of(s, s.actuator_dyntype == DynType.NONE)


@functools.lru_cache(32)
def lagging_dofs(s: Structure) -> np.ndarray:
    """(nv,): the joints that a control accelerates only through a filter or an integrator."""
    linear = [DynType.FILTER, DynType.FILTEREXACT, DynType.INTEGRATOR]
    lagging: np.ndarray = _joints_of(s, np.isin(s.actuator_dyntype, linear)) & ~driven_dofs(s)
    return lagging


@functools.lru_cache(32)
def _robot_dofs(s: Structure) -> np.ndarray:
    """(nv,): the joints of each tree that has an actuator, and the translation of a vehicle."""
    tree = s.body_rootid[s.dof_bodyid]
    in_robot = np.isin(tree, tree[_moved_by(s).any(1) | driven_dofs(s)])
    is_vehicle = np.isin(np.arange(s.nv), s.topology.lone_free_dofs[:, :3])
    dofs: np.ndarray = in_robot & (~_is_free(s) | is_vehicle)
    return dofs


def as_max_speed(s: Structure, max_speed: Any) -> Any:
    """The argument, checked, as one limit for each dof. None if there is no limit to keep."""
    if max_speed is None:
        return checks.as_floats("max_speed", s.max_speed) if s.speed_limits else None
    limit = checks.as_floats("max_speed", max_speed)
    if limit.ndim:
        checks.check_shape("max_speed", limit, (s.nv,), "a limit for each dof")
    if not is_tracer(limit) and not np.all(np.asarray(limit) > 0):
        raise ArgumentError(f"max_speed must be positive, or inf for no limit, not {max_speed}.")
    if limit.ndim:
        return limit
    return (jnp if is_tracer(limit) else np).where(_robot_dofs(s), limit, np.inf)


def with_speed_bounds(s: Structure, limit: Any, constraints: Sequence[Constraint]) -> Any:
    """`limit` (nv,) or None, lowered to that of any `speed_bounds` on the driven joints."""
    for constraint in constraints:
        if isinstance(constraint.fn, SpeedBounds):
            bound = jnp.maximum(constraint.fn.of_each_dof(s, constraint.params), _LEAST_LIMIT)
            bound = jnp.where(driven_dofs(s), bound, jnp.inf)
            limit = bound if limit is None else jnp.minimum(limit, bound)
    return limit


def _ripples(s: Structure, substeps: int) -> bool:
    """Whether a servo's speed may peak between knots."""
    return substeps > 1 and bool(np.any(s.actuator_biastype == BiasType.AFFINE))


def _ripple(sys: System, substeps: int) -> Any:
    """(nv,): by what fraction a cruising servo is faster within a knot than at its end.

    The target is a staircase, so the force is a sawtooth, which damping or inertia smooths.
    """
    s = sys.structure
    if not _ripples(s, substeps):
        return 0.0
    gear_sq = (s.dof_actuators & (s.actuator_biastype == BiasType.AFFINE)) * (
        sys.actuator_gear[:, 0] ** 2
    )
    stiffness, damping = (gear_sq @ jnp.abs(sys.actuator_biasprm[:, k]) for k in (1, 2))
    dt = substeps * s.timestep
    of_damping = (damping + sys.dof_damping) / (dt - s.timestep)
    return stiffness / jnp.maximum(of_damping, 8 / (sys.dof_invweight0 * dt**2))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _RelativeExcess:
    """One row for each dof, as a fraction of the speed that is planned for it at a knot."""

    substeps: int

    def __call__(self, sys: System, state: State, max_speed: Array) -> Array:
        inverse_limit = (1 + _ripple(sys, self.substeps)) / _PLANNED_SHARE * (1 / max_speed)
        excess: Array = jnp.abs(state.qvel) * inverse_limit - 1
        return excess


def with_max_speed(
    s: Structure, constraints: tuple[Constraint, ...], max_speed: Any, substeps: int
) -> tuple[Constraint, ...]:
    """The constraints, followed by that of the argument `max_speed` if there is a limit to keep."""
    limit = as_max_speed(s, max_speed)
    if _ripples(s, substeps):
        limit = with_speed_bounds(s, limit, constraints)
    if limit is None:
        return constraints
    fn = _RelativeExcess(substeps)
    return *constraints, Constraint(
        "max_speed", False, False, ("params",), fn, limit, curvature_band=_CURVATURE_BAND
    )


def max_speed_in(constraints: tuple[Constraint, ...]) -> Array | None:
    """(nv,): the limits that `with_max_speed` has added, if any."""
    return next((c.params for c in constraints if isinstance(c.fn, _RelativeExcess)), None)
