"""Equalities, friction loss and limits, as rows of MuJoCo's soft constraint model (Todorov 2014).

In the symbols of the chapter Computation of MuJoCo's manual, a row has a Jacobian J (`efc_J`), a
reference acceleration aref (`efc_aref`) and a regularizer R (`efc_R`), whose inverse is D
(`efc_D`). Its force is D (aref - J qacc), clamped to bounds that depend on its kind: none for an
equality, plus or minus the friction loss, and one sign for a limit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.constraint import equalities
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.enums import Disable
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth import tendons
from kinegrad.dynamics.smooth.kinematics import Configuration
from kinegrad.numerics import loops, rotations
from kinegrad.numerics.arrays import clamp, columns, jit, rows
from kinegrad.numerics.linalg import dot, matvec

T = TypeVar("T")
_IMPEDANCE_RANGE = (1e-4, 0.9999)  # mjMINIMP and mjMAXIMP
_TINY = 1e-15  # mjMINVAL
# A tuple, because JAX would reuse its float64 copy of a shared array in a float32 trace.
_DEFAULT_SOLREF = (0.02, 1.0)


class ConstraintRows(NamedTuple):
    """Each row's force is `efc_d * (aref - jacobian @ qacc)`, clamped to its bounds."""

    jacobian: Array  # (n, nv): efc_J
    aref: Array  # the reference acceleration
    efc_d: Array  # 1 / R
    low: Array  # the bounds on the force
    high: Array  # equal to `low` in a row that is switched off
    damping: Array  # as in `Softness`
    spring_rate: Array
    compliance: Array  # R / (R + invweight): the row's share in its residual's response to force

    def unclamped_force(self, qacc: Array) -> Array:
        """Each row's force before its bounds."""
        return self.efc_d * (self.aref - self.jacobian @ qacc)

    def clamped(self, unclamped: Array) -> Array:
        inside = jnp.where(self.low < self.high, unclamped, 0.0)
        return jnp.where(
            unclamped < self.low, self.low, jnp.where(unclamped > self.high, self.high, inside)
        )

    def active_d(self, unclamped: Array) -> Array:
        """D for each row whose force lies within its bounds, and zero for the others."""
        inside = (self.low < self.high) & (self.low <= unclamped) & (unclamped <= self.high)
        return jnp.where(inside, self.efc_d, 0.0)

    def joint_force(self, qacc: Array) -> Array:
        return self.clamped(self.unclamped_force(qacc)) @ self.jacobian

    def hessian(self, qacc: Array) -> Array:
        """The Hessian of the rows' cost, J' D J, which is minus the Jacobian of `joint_force`."""
        return (self.jacobian.T * self.active_d(self.unclamped_force(qacc))) @ self.jacobian

    def any_active(self) -> Array:
        """Whether any row is switched on."""
        return jnp.any(self.low < self.high)


def _joined(nv: int, groups: Iterable[ConstraintRows]) -> ConstraintRows:
    parts = [*groups] or [ConstraintRows(jnp.zeros((0, nv)), *[jnp.zeros(0)] * 7)]
    return ConstraintRows(*map(jnp.concatenate, zip(*parts, strict=True)))


class RowGroups(NamedTuple):
    """All rows. Those of limits are skipped in the usual case that none is reached."""

    equalities: ConstraintRows
    friction: ConstraintRows
    limits: ConstraintRows

    @property
    def permanent(self) -> ConstraintRows:
        """The rows of equalities and friction loss."""
        if not len(self.equalities.low):
            return self.friction
        return _joined(self.friction.jacobian.shape[1], (self.equalities, self.friction))

    def total(self, evaluate: Callable[[ConstraintRows], T]) -> T:
        """The sum of `evaluate` over all rows, leaf by leaf. Booleans are joined by or."""
        of_permanent = evaluate(self.permanent)
        if not len(self.limits.low):
            return of_permanent
        zeros = jax.tree.map(jnp.zeros_like, of_permanent)
        of_limits = jax.lax.cond(
            self.limits.any_active(), lambda: evaluate(self.limits), lambda: zeros
        )
        both: T = jax.tree.map(jnp.add, of_permanent, of_limits)
        return both

    def joint_force(self, qacc: Array) -> Array:
        return self.total(lambda rows: rows.joint_force(qacc))

    def hessian(self, qacc: Array) -> Array:
        return self.total(lambda rows: rows.hessian(qacc))

    def any_active(self) -> Array:
        return self.permanent.any_active() | self.limits.any_active()


class SolverParameters(NamedTuple):
    """What sets the softness of each row. `invweight` approximates the diagonal of J M^-1 J'."""

    solref: Array
    solimp: Array
    invweight: Array

    def select(self, index: np.ndarray) -> SolverParameters:
        return SolverParameters(*(rows(x, index) for x in self))


class Softness(NamedTuple):
    """How rows give. Their aref changes at the rate `-damping * (J @ qacc) - spring_rate`."""

    aref: Array
    efc_d: Array
    damping: Array  # [1/s]
    spring_rate: Array


def _impedance(solimp: Array, violation: Any) -> tuple[Array, Array]:
    """MuJoCo's impedance d(r) at this violation r, and its value `d_max` for large ones."""
    d_min, d_max, width, midpoint, power = columns(solimp)
    d_min, d_max, midpoint = (clamp(x, *_IMPEDANCE_RANGE) for x in (d_min, d_max, midpoint))
    power, flat = clamp(power, 1.0, jnp.inf), width <= _TINY
    x = clamp(jnp.abs(violation) * (1 / jnp.where(flat, 1.0, width)), 0.0, 1.0)
    first_half = x <= midpoint
    span = jnp.where(first_half, midpoint, 1 - midpoint)
    fraction = jnp.where(first_half, x, 1 - x) / span
    spline = jnp.where(fraction > 0, span * jnp.where(fraction > 0, fraction, 1.0) ** power, 0.0)
    blend = jnp.where(flat, 0.5, jnp.where(first_half, spline, 1 - spline))
    return d_min + blend * (d_max - d_min), d_max


def softness(
    s: Structure, parameters: SolverParameters, error: Any, violation: Any, velocity: Any
) -> Softness:
    """The reference acceleration aref and D = 1 / R of rows with this error and this velocity.

    `violation` sets the impedance. It is the size of the error of the whole constraint that a row
    belongs to.
    """
    solref, solimp, invweight = parameters
    impedance, d_max = _impedance(solimp, violation)
    mixed_formats = (solref[..., :1] > 0) != (solref[..., 1:] > 0)  # MuJoCo then uses its default
    first, second = columns(jnp.where(mixed_formats, np.array(_DEFAULT_SOLREF), solref))
    standard = first > 0
    min_time_constant = 2 * s.timestep if s.enabled(Disable.REFSAFE) else 0.0
    time_constant = jnp.where(standard, clamp(first, min_time_constant, jnp.inf), 1.0)
    damping_ratio = jnp.where(standard, second, 1.0)
    stiffness = jnp.where(standard, 1 / (time_constant * damping_ratio) ** 2, -first) / d_max**2
    damping = jnp.where(standard, 2 / time_constant, -second) / d_max
    efc_r = (1 - impedance) * invweight / impedance
    spring = stiffness * impedance
    aref = -damping * velocity - spring * error
    return Softness(aref, 1 / clamp(efc_r, _TINY, jnp.inf), damping, spring * velocity)


def _rows(
    jacobian: Array, soft: Softness, low: Array, high: Array, compliance: Array | None = None
) -> ConstraintRows:
    compliance = jnp.ones_like(low) if compliance is None else compliance
    return ConstraintRows(jacobian, *soft[:2], low, high, *soft[2:], compliance)


def _friction_rows(
    s: Structure, parameters: SolverParameters, jacobian: Array, qvel: Array, friction_loss: Array
) -> ConstraintRows:
    """Rows of dry friction. The compiler removes those whose friction loss is pinned at zero."""
    zeros = jnp.zeros_like(friction_loss)
    efc_d, damping = loops.map_rows(lambda row: softness(s, row, 0.0, 0.0, 0.0)[1:3], parameters)
    soft = Softness(-damping * (jacobian @ qvel), efc_d, damping, zeros)
    compliance = 1 / (1 + efc_d * parameters.invweight)
    return _rows(jacobian, soft, -friction_loss, friction_loss, compliance)


class _Limits(NamedTuple):
    """Rows of limits, before their softness is known."""

    parameters: SolverParameters
    jacobian: Array
    error: Array  # the distance from the limit, less its margin
    low: Array
    high: Array


def _one_sided(parameters: SolverParameters, jacobian: Array, error: Array) -> _Limits:
    high = jnp.where(error < 0, jnp.inf, 0.0)
    return _Limits(parameters, jacobian, error, jnp.zeros_like(error), high)


def _limit_rows(s: Structure, groups: list[_Limits], qvel: Array) -> ConstraintRows:
    """Only the limits that are reached get their softness."""
    parameters, jacobian, error, low, high = jax.tree.map(lambda *x: jnp.concatenate(x), *groups)

    def of_row(reached: Array, row: SolverParameters, error: Array, velocity: Array) -> Softness:
        zero = jnp.zeros_like(error)
        soft: Softness = jax.lax.cond(
            reached, lambda: softness(s, row, error, error, velocity), lambda: Softness(*[zero] * 4)
        )
        return soft

    reached = low < high
    soft = jax.lax.cond(
        reached.any(),
        lambda: loops.map_rows(of_row, reached, parameters, error, jacobian @ qvel),
        lambda: Softness(*[jnp.zeros_like(error)] * 4),
    )
    return _rows(jacobian, soft, low, high)


def _has_margin(s: Structure, field: str, ids: np.ndarray) -> bool:
    """Whether any of these elements may have a margin, because it is not pinned at zero."""
    return field not in s.pins or bool(np.any(s.pins[field][ids] != 0))


def _range_limits(
    parameters: SolverParameters,
    jacobian: Array,
    x: Array,
    ranges: Array,
    margin: Array,
    has_margin: bool,
) -> list[_Limits]:
    """Without a margin, only one end of a range acts at a time, so one row serves both."""
    low, high = columns(ranges)
    to_low, to_high = x - low - margin, high - x - margin
    if has_margin:
        sides = ((jacobian, to_low), (-jacobian, to_high))
        return [_one_sided(parameters, moment, gap) for moment, gap in sides]
    error = jnp.where(to_high < 0, -to_high, to_low)
    bounds = jnp.where(to_high < 0, -jnp.inf, 0.0), jnp.where(to_low < 0, jnp.inf, 0.0)
    return [_Limits(parameters, jacobian, error, *bounds)]


def _friction_losses(
    model: Model, configuration: Configuration, qvel: Array
) -> Iterator[ConstraintRows]:
    s = model.structure
    parameters = SolverParameters(model.dof_solref, model.dof_solimp, model.dof_invweight0)
    if s.nv:
        yield _friction_rows(s, parameters, jnp.eye(s.nv), qvel, model.dof_frictionloss)
    if s.ntendon:
        parameters = SolverParameters(
            model.tendon_solref_fri, model.tendon_solimp_fri, model.tendon_invweight0
        )
        moment = tendons.paths(model, configuration).moment
        yield _friction_rows(s, parameters, moment, qvel, model.tendon_frictionloss)


def _limits(model: Model, configuration: Configuration) -> Iterator[_Limits]:
    s, t, qpos = model.structure, model.structure.topology, configuration.qpos
    parameters = SolverParameters(
        model.jnt_solref, model.jnt_solimp, rows(model.dof_invweight0, s.jnt_dofadr)
    )
    if len(ids := t.scalar[s.jnt_limited[t.scalar]]):
        bounds = (
            rows(qpos, s.jnt_qposadr[ids]),
            rows(model.jnt_range, ids),
            rows(model.jnt_margin, ids),
        )
        moment = rows(jnp.eye(s.nv), s.jnt_dofadr[ids])
        has_margin = _has_margin(s, "jnt_margin", ids)
        yield from _range_limits(parameters.select(ids), moment, *bounds, has_margin)
    if len(ball_index := np.flatnonzero(s.jnt_limited[t.ball])):
        ids = t.ball[ball_index]
        rotation_vector = rotations.log(rows(manifold.quaternions(s, qpos), ball_index))
        axis = rotations.normalised(rotation_vector)
        error = rows(model.jnt_range.max(-1) - model.jnt_margin, ids) - dot(axis, rotation_vector)
        jacobian = -matvec(np.eye(s.nv)[t.quat_dof[ball_index]].mT, axis)
        yield _one_sided(parameters.select(ids), jacobian, error)
    if len(ids := np.flatnonzero(s.tendon_limited)):
        parameters = SolverParameters(
            model.tendon_solref_lim, model.tendon_solimp_lim, model.tendon_invweight0
        )
        lengths, moment = (rows(x, ids) for x in tendons.paths(model, configuration))
        bounds = lengths, rows(model.tendon_range, ids), rows(model.tendon_margin, ids)
        has_margin = _has_margin(s, "tendon_margin", ids)
        yield from _range_limits(parameters.select(ids), moment, *bounds, has_margin)


def _equalities(
    model: Model, configuration: Configuration, qvel: Array, eq_active: Array
) -> Iterator[ConstraintRows]:
    for violations in equalities.violations(model, configuration, qvel):
        solref, solimp = (rows(x, violations.equality) for x in (model.eq_solref, model.eq_solimp))
        parameters = SolverParameters(solref, solimp, violations.invweight)
        velocity = violations.jacobian @ qvel
        soft = softness(model.structure, parameters, violations.error, violations.norm, velocity)
        soft = soft._replace(aref=soft.aref - violations.bias)
        active = rows(eq_active, violations.equality)
        # A row that no dof can move exerts no force, and its infinite D would only do harm.
        max_force = jnp.where(active & (violations.invweight > 0), jnp.inf, 0.0)
        yield _rows(violations.jacobian, soft, -max_force, max_force)


@jit
def constraint_rows(
    model: Model, configuration: Configuration, qvel: Array, eq_active: Array
) -> RowGroups:
    s = model.structure

    def enabled(flag: Disable, groups: Iterator[T]) -> list[T]:
        return [*groups] if s.enabled(Disable.CONSTRAINT | flag) else []

    limits = enabled(Disable.LIMIT, _limits(model, configuration))
    return RowGroups(
        _joined(
            s.nv, enabled(Disable.EQUALITY, _equalities(model, configuration, qvel, eq_active))
        ),
        _joined(s.nv, enabled(Disable.FRICTIONLOSS, _friction_losses(model, configuration, qvel))),
        _limit_rows(s, limits, qvel) if limits else _joined(s.nv, []),
    )
