"""What RNEA and CRBA share: the bodies' inertias in world axes, and the map to joint forces."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Configuration, Kinematics, kinematics
from kinegrad.numerics.arrays import cat, rows
from kinegrad.numerics.linalg import dot, matmul, symmetric
from kinegrad.numerics.rotations import cross


class Bodies(NamedTuple):
    """The poses and rotational inertias of all bodies in one configuration."""

    kin: Kinematics
    inertia: Array  # (nbody, 3, 3) [kg m^2], about the centre of mass, in world axes


def place_bodies(model: Model, configuration: Configuration) -> Bodies:
    """Run forward kinematics, and rotate each body's inertia into world axes."""
    kin = kinematics(model, configuration)
    # R diag(I) R' equals the third principal moment times the identity, plus a rank-one term along
    # each of the other two principal axes. The third axis is then never computed.
    third_moment = model.body_inertia[:, 2:, None]
    axes = matmul(kin.rot, model.body_irot[:, :, :2])
    scaled_axes = axes * (model.body_inertia[:, None, :2] - third_moment)
    return Bodies(kin, symmetric(third_moment * np.eye(3) + matmul(scaled_axes, axes.mT)))


def joint_forces(model: Model, kin: Kinematics, force: Array, torque: Any) -> Array:
    """J' f (nv,), for a force and a torque (nbody, 3) on each body's centre of mass.

    This is RNEA's backward pass: sum the wrenches over each subtree, and project on its joint.
    """
    wrench = cat(torque + cross(kin.com, force), force)
    return dot(kin.axes, model.structure.topology.moves.T @ wrench)


def subtree(s: Structure, root: int) -> list[int]:
    """A body and all of its descendants."""
    members = [root]
    for body in range(root + 1, s.nbody):
        if s.body_parentid[body] in members:
            members.append(body)
    return members


def subtree_mean(model: Model, root: int, values: Array) -> Array:
    """The mass-weighted mean of `values` over a subtree, or the root's value if it has no mass."""
    members = subtree(model.structure, root)
    mass = rows(model.body_mass, members)
    has_mass = mass.sum() > 0
    mean = mass @ rows(values, members) / jnp.where(has_mass, mass.sum(), 1.0)
    return jnp.where(has_mass, mean, values[root])
