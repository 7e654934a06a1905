"""MuJoCo's soft constraints, as rows that the solver treats alike. See its chapter Computation."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics import manifold, rotations
from kinegrad.dynamics.arrays import clamp, dot, jit, matvec, rows
from kinegrad.dynamics.parameters import Model
from kinegrad.dynamics.structure import Disable, Structure

_IMPEDANCE_RANGE = (1e-4, 0.9999)
_TINY = 1e-15


class Rows(NamedTuple):
    """Each row's force is `weight * (reference - jacobian @ qacc)`, kept within its bounds."""

    jacobian: Array  # (n, nv)
    reference: Array  # acceleration
    weight: Array
    low: Array
    high: Array  # equal to `low` in a row that is switched off

    def pull(self, qacc: Array) -> Array:
        """Each row's force before its bounds."""
        return self.weight * (self.reference - self.jacobian @ qacc)

    def bounded(self, pull: Array) -> Array:
        inside = jnp.where(self.low < self.high, pull, 0.0)
        return jnp.where(pull < self.low, self.low, jnp.where(pull > self.high, self.high, inside))

    def stiffness(self, pull: Array) -> Array:
        """The weight of each row that lies within its bounds, and zero for the others."""
        inside = (self.low < self.high) & (self.low <= pull) & (pull <= self.high)
        return jnp.where(inside, self.weight, 0.0)

    def joint_force(self, qacc: Array) -> Array:
        return self.bounded(self.pull(qacc)) @ self.jacobian

    def hessian(self, qacc: Array) -> Array:
        """Minus the derivative of `joint_force`."""
        return (self.jacobian.T * self.stiffness(self.pull(qacc))) @ self.jacobian

    def engaged(self) -> Array:
        return jnp.any(self.low < self.high)


def _impedance(solimp: Array, violation: Any) -> tuple[Array, Array]:
    """The impedance at this violation, and far beyond the constraint."""
    near, far, width, middle, power = solimp.T
    near, far, middle = (clamp(x, *_IMPEDANCE_RANGE) for x in (near, far, middle))
    power, flat = clamp(power, 1.0, jnp.inf), width <= _TINY
    x = clamp(jnp.abs(violation) * (1 / jnp.where(flat, 1.0, width)), 0.0, 1.0)
    rising = x <= middle
    reach = jnp.where(rising, middle, 1 - middle)
    part = jnp.where(rising, x, 1 - x) / reach
    curve = jnp.where(part > 0, reach * jnp.where(part > 0, part, 1.0) ** power, 0.0)
    blend = jnp.where(flat, 0.5, jnp.where(rising, curve, 1 - curve))
    return near + blend * (far - near), far


def _soften(
    s: Structure, solref: Array, solimp: Array, violation: Any, speed: Array, invweight: Array
) -> tuple[Array, Array]:
    """The reference acceleration and the weight of rows with this violation and its rate."""
    impedance, far = _impedance(solimp, violation)
    mixed = (solref[:, :1] > 0) != (solref[:, 1:] > 0)  # MuJoCo falls back on its default
    first, second = jnp.where(mixed, np.array([0.02, 1.0]), solref).T
    standard = first > 0
    shortest = 2 * s.timestep if s.enabled(Disable.REFSAFE) else 0.0
    time = jnp.where(standard, clamp(first, shortest, jnp.inf), 1.0)
    ratio = jnp.where(standard, second, 1.0)
    stiffness = jnp.where(standard, 1 / (time * ratio) ** 2, -first) / far**2
    damping = jnp.where(standard, 2 / time, -second) / far
    softness = (1 - impedance) * invweight / impedance
    reference = -damping * speed - stiffness * impedance * violation
    return reference, 1 / clamp(softness, _TINY, jnp.inf)


def _friction_rows(model: Model, qvel: Array) -> Rows:
    """One for each dof. Those whose friction is pinned at zero fold away."""
    s, most = model.structure, model.dof_frictionloss
    soft = _soften(s, model.dof_solref, model.dof_solimp, 0.0, qvel, model.dof_invweight0)
    return Rows(jnp.eye(s.nv), *soft, -most, most)


def _limit_rows(
    model: Model, qvel: Array, joints: np.ndarray, distance: Array, jacobian: Any
) -> Rows:
    s = model.structure
    violation = distance - rows(model.jnt_margin, joints)
    solref, solimp = rows(model.jnt_solref, joints), rows(model.jnt_solimp, joints)
    invweight = rows(model.dof_invweight0, s.jnt_dofadr[joints])
    soft = _soften(s, solref, solimp, violation, jacobian @ qvel, invweight)
    return Rows(jacobian, *soft, jnp.zeros(len(joints)), jnp.where(violation < 0, jnp.inf, 0.0))


def _scalar_limits(model: Model, qpos: Array, qvel: Array, joints: np.ndarray) -> Rows:
    s = model.structure
    position, (low, high) = rows(qpos, s.jnt_qposadr[joints]), rows(model.jnt_range, joints).T
    distance, unit = jnp.append(position - low, high - position), np.eye(s.nv)[s.jnt_dofadr[joints]]
    return _limit_rows(model, qvel, np.tile(joints, 2), distance, np.vstack([unit, -unit]))


def _ball_limits(model: Model, qpos: Array, qvel: Array, joints: np.ndarray) -> Rows:
    s, t = model.structure, model.structure.topology
    place = np.searchsorted(t.ball, joints)
    turn = rotations.log(rows(manifold.quaternions(s, qpos), place))
    axis = rotations.normalised(turn)
    distance = rows(model.jnt_range, joints).max(-1) - dot(axis, turn)
    jacobian = -matvec(np.eye(s.nv)[t.quat_dof[place]].mT, axis)
    return _limit_rows(model, qvel, joints, distance, jacobian)


@jit
def constraint_rows(model: Model, qpos: Array, qvel: Array) -> Rows:
    s, t = model.structure, model.structure.topology
    groups = [Rows(jnp.zeros((0, s.nv)), *[jnp.zeros(0)] * 4)]
    if s.enabled(Disable.CONSTRAINT | Disable.FRICTIONLOSS):
        groups.append(_friction_rows(model, qvel))
    if s.enabled(Disable.CONSTRAINT | Disable.LIMIT):
        for joints, limits in ((t.scalar, _scalar_limits), (t.ball, _ball_limits)):
            if s.jnt_limited[joints].any():
                groups.append(limits(model, qpos, qvel, joints[s.jnt_limited[joints]]))
    return Rows(*map(jnp.concatenate, zip(*groups, strict=True)))
