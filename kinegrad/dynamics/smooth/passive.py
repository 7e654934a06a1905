"""Passive forces: the springs and dampers of joints and tendons, and gravity compensation.

A force's *damping* is minus its derivative with respect to velocity, for the implicit integrators.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.topology import span
from kinegrad.dynamics.smooth import tendons
from kinegrad.dynamics.smooth.bodies import joint_forces
from kinegrad.dynamics.smooth.kinematics import Configuration, Kinematics
from kinegrad.numerics.arrays import assemble, columns, pick, rows
from kinegrad.numerics.linalg import length


def spring_force(model: Model, qpos: Array) -> Array:
    """(nv,): the force of the joints' polynomial springs."""
    s, t = model.structure, model.structure.topology
    displacement = manifold.position_difference(s, qpos, model.qpos_spring)
    x = displacement  # the polynomial's argument
    if len(t.quat_joint):  # for a spring on three dofs, that is the norm of its displacement
        triples = [t.quat_dof, span(s.jnt_dofadr[t.free], 3)]
        norms = [(dofs, length(rows(displacement, dofs)).repeat(3)) for dofs in triples]
        scalar = s.jnt_dofadr[t.scalar]
        x = assemble(s.nv, 0.0, (scalar, rows(displacement, scalar)), *norms)
    quadratic, cubic = columns(rows(model.jnt_stiffnesspoly, s.dof_jntid))
    return -displacement * (rows(model.jnt_stiffness, s.dof_jntid) + x * (quadratic + x * cubic))


def _damper(linear: Array, higher_order: Array, velocity: Array) -> tuple[Array, Array]:
    """A polynomial damper's force and damping."""
    quadratic, cubic = columns(higher_order)
    quadratic, cubic = quadratic * jnp.abs(velocity), cubic * velocity * velocity
    return -velocity * (linear + quadratic + cubic), linear + 2 * quadratic + 3 * cubic


def joint_dampers(model: Model, qvel: Array) -> tuple[Array, Array]:
    """The force (nv,) and the damping (nv,) of the joints' dampers."""
    return _damper(model.dof_damping, model.dof_dampingpoly, qvel)


def _cable_tension(spring: Array, damper: Array) -> Array:
    """The combined tension, which never pushes and stays under three times that of the spring."""
    taut, scale = spring > 0, jnp.where(damper > 0, 2.0, 1.0)
    norm_sq = jnp.where(taut, (scale * spring) ** 2 + damper**2, 1.0)
    return jnp.where(taut, spring * (1 + scale * damper * jax.lax.rsqrt(norm_sq)), 0.0)


def tendon_forces(
    model: Model, configuration: Configuration, kin: Kinematics, qvel: Array
) -> tuple[Array, Array]:
    """The joint force (nv,) and the damping (nv, nv) of the tendons' springs and dampers."""
    s = model.structure
    if not s.ntendon:
        return jnp.zeros(s.nv), jnp.zeros((s.nv, s.nv))
    lengths, moment = tendons.paths(model, configuration, kin)
    low, high = columns(model.tendon_lengthspring)  # the spring's dead band
    stretch = jnp.where(
        lengths >= high, lengths - high, jnp.where(lengths <= low, lengths - low, 0.0)
    )
    quadratic, cubic = columns(model.tendon_stiffnesspoly)
    spring = -stretch * (model.tendon_stiffness + stretch * (quadratic + stretch * cubic))
    damper, damping = _damper(model.tendon_damping, model.tendon_dampingpoly, moment @ qvel)
    force = spring + damper
    if tendons.has_spatial(s):
        pull = jnp.where(lengths > high, -spring, 0.0)
        tension, cable_damping = jax.jvp(lambda x: _cable_tension(pull, x), (-damper,), (damping,))
        is_cable = ~s.is_fixed_tendon & (low == 0) & (high > 0)
        force, damping = pick(is_cable, (-tension, cable_damping), (force, damping))
    # As in MuJoCo, a tendon that couples two branches of the tree is integrated explicitly.
    damping = jnp.where(tendons.spans_branches(s), 0.0, damping)
    return force @ moment, (moment.T * damping) @ moment


def gravity_compensation(model: Model, kin: Kinematics) -> Array:
    """(nv,): the joint forces that cancel the fraction `body_gravcomp` of each body's weight."""
    force = (model.body_mass * model.body_gravcomp)[:, None] * -model.gravity
    return joint_forces(model, kin, force, 0.0)
