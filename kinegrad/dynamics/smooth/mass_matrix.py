"""The mass matrix, by the composite rigid-body algorithm (CRBA; Featherstone 2008, section 6.2).

With S_i the motion axis of dof i, and I_i the composite inertia of all the bodies that it moves,
M[i, j] = S_j' I_i S_i wherever j is i or one of its ancestors. The same algorithm takes any other
symmetric matrix of each body, such as a fluid's damping or a contact's stiffness, to joint space.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth import tendons
from kinegrad.dynamics.smooth.bodies import Bodies
from kinegrad.dynamics.smooth.kinematics import Kinematics
from kinegrad.numerics.arrays import cat, halves, jit
from kinegrad.numerics.linalg import dot, matmul, matvec, outer, symmetric
from kinegrad.numerics.rotations import cross, skew

_MAX_UNROLLED_ENTRIES = 700  # in the lower triangle of a matrix that is nearly dense


def composite_inertias(model: Model, bodies: Bodies) -> tuple[Array, Array, Array]:
    """The mass (nv,), first moment (nv, 3) and inertia (nv, 3, 3) of all that each dof moves.

    They are taken about the bodies' origin, which `kinematics` defines.
    """
    com, subtrees = bodies.kin.com, model.structure.topology.moves.T
    moment = model.body_mass[:, None] * com
    # The parallel-axis theorem.
    products = symmetric(outer(moment, com))
    squares = jnp.sum(products * np.eye(3), -1) @ (1 - np.eye(3))
    inertia = bodies.inertia + jnp.where(np.eye(3, dtype=bool), squares[:, None], -products)
    return subtrees @ model.body_mass, subtrees @ moment, jnp.tensordot(subtrees, inertia, 1)


@jit
def crba(model: Model, bodies: Bodies) -> Array:
    """The mass matrix (nv, nv), armature included."""
    mass, moment, inertia = composite_inertias(model, bodies)
    angular, linear = halves(bodies.kin.axes)
    momenta = cat(
        matvec(inertia, angular) + cross(moment, linear),
        mass[:, None] * linear + cross(angular, moment),
    )
    without_armature = _symmetric_projection(model.structure, bodies.kin, momenta)
    return without_armature + tendons.armature(model, bodies.kin)


def _symmetric_projection(s: Structure, kin: Kinematics, momenta: Array) -> Array:
    """The symmetric matrix (nv, nv) of S_j' I_i S_i, given the `momenta` I_i S_i (nv, 6)."""
    return symmetric(project_on_ancestors(s.topology.dof_ancestors, kin.axes, momenta))


def project_on_ancestors(ancestors: np.ndarray, axes: Array, momenta: Array) -> Array:
    """(n, nv): S_j' I_i S_i for n dofs i with these `momenta`, and each of their `ancestors` j."""
    # A kernel runs a dense product as a loop, which beats unrolled code on a long chain.
    is_long_chain = np.count_nonzero(ancestors) > max(_MAX_UNROLLED_ENTRIES, len(axes) ** 2 / 4)
    return jnp.where(
        ancestors, momenta @ axes.T if is_long_chain else dot(momenta[:, None], axes), 0
    )


def to_joint_space(s: Structure, kin: Kinematics, spatial: Array) -> Array:
    """The sum of J' K J (nv, nv), for a symmetric K (nbody, 6, 6) about each body's origin."""
    composite = jnp.tensordot(s.topology.moves.T, spatial, 1)
    return _symmetric_projection(s, kin, matvec(composite, kin.axes))


def com_to_joint_space(s: Structure, kin: Kinematics, angular: Array, linear: Array) -> Array:
    """`to_joint_space`, for matrices that are block diagonal about each body's centre of mass.

    angular, linear: (nbody, 3, 3), the two blocks.
    """
    arm = skew(kin.com)
    coupling = matmul(arm, linear)
    spatial = jnp.block([[angular + matmul(coupling, arm.mT), coupling], [coupling.mT, linear]])
    return to_joint_space(s, kin, symmetric(spatial))
