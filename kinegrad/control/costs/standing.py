"""The default cost's terms and weights for a robot that stands on the ground.

A short plan cannot see a slow fall. The capture point (Pratt et al. 2006, "Capture Point: A Step
toward Humanoid Push Recovery") is the part of the state that diverges, so its cost at the end of
a plan stands for all that would follow. Its velocity here is that of the angular momentum about
the feet, which a last kick of the limbs cannot change.

A robot on narrow feet must step when it is pushed. Leaning over the moved feet would then bring its
base most of the way back, and leave it there on its toes, so the place of each foot has a cost too.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler import kernel
from kinegrad.control.costs import governor
from kinegrad.control.costs.terms import Cost, least_squares
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.parameters import Model, pinned_model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.bodies import place_bodies
from kinegrad.dynamics.smooth.kinematics import Kinematics, at_position
from kinegrad.dynamics.smooth.mass_matrix import composite_inertias
from kinegrad.dynamics.system import System
from kinegrad.numerics.arrays import cat, clamp, halves, rows
from kinegrad.numerics.linalg import length, matvec, outer
from kinegrad.numerics.rotations import cross

# Final weights, times the horizon. Soft ground and weak servos keep a pose from being met exactly,
# and a heavy weight on that error has the plan end with a jump. The base's place needs one, or
# a robot that has stepped would stay where it is. The capture point is measured in robot sizes.
# Pairs are for a wide support and a narrow one, where a heavy capture point makes steps too long.
_POSE_WEIGHTS, _BALANCE_WEIGHTS, _PLACE_WEIGHT = (2.0, 3.0), (10.0, 7.0), 40.0
_FEET_WEIGHT = 30.0  # shared among narrow feet. Their height is free, so that they can step.
_SOLE = 0.03  # of the robot's size: geoms within about this of the lowest one are its support
_NARROW, _WIDE = 0.15, 0.25  # the half-width of a support, over the height of the centre of mass
_LIGHT = 1e-4  # of the robot's mass times the square of its size


class StandingWeights(NamedTuple):
    dofs: Array  # (nv,): factors on the weights of positions and velocities
    final: Array  # (nv,): further factors at the end, per knot of the horizon
    effort: Array  # (nu,): to be added
    balance: Cost  # the final cost, per knot of the horizon


def _solid_geoms(s: Structure, base: int) -> np.ndarray:
    of_robot = np.flatnonzero(s.body_rootid[s.geom_bodyid] == s.jnt_bodyid[base])
    return np.intersect1d(of_robot, s.contact_pairs[:, :2])


def _extremities(s: Structure, geoms: np.ndarray) -> np.ndarray:
    """(extremities, geoms): the geoms of each body that has none of the others below it."""
    bodies = np.unique(s.geom_bodyid[geoms])
    below = s.topology.body_ancestors[np.ix_(bodies, bodies)] * (bodies[:, None] != bodies)
    owns: np.ndarray = bodies[~below.any(0), None] == s.geom_bodyid[geoms]
    return owns


def standing_bases(s: Structure) -> list[int]:
    return [base for base in governor.grounded_bases(s) if len(_solid_geoms(s, base))]


def _support(model: Model, kin: Kinematics, base: int, up: Array, sole: Array) -> tuple[Array, ...]:
    """The centre of the lowest geoms, its Jacobian (nv, 3), their least half-width, and the feet.

    The last is the Jacobian (extremities, nv, 3) of each, times the root of its share of them.
    """
    s, geoms = model.structure, _solid_geoms(model.structure, base)
    bodies, (angular, linear) = s.geom_bodyid[geoms], halves(kin.axes)
    points = rows(kin.pos, bodies) + matvec(rows(kin.rot, bodies), rows(model.geom_pos, geoms))
    shares = jax.nn.softmax(-points @ up / sole)
    centre = shares @ points

    def jacobian(weights: Array) -> Array:
        carried = s.topology.moves[bodies].T * weights
        return jnp.add(carried.sum(1)[:, None] * linear, cross(angular, carried @ points))

    parts = (shares * owns for owns in _extremities(s, geoms))
    feet = jnp.stack([jacobian(part) / jnp.sqrt(part.sum() + 1e-12) for part in parts])

    level = cross(points - centre, up)
    covariance = (level.T * shares) @ level
    trace = jnp.trace(covariance)
    # The product of its two eigenvalues over their sum is between a half and all of the lesser.
    variance = (trace**2 - jnp.sum(covariance**2)) / (2 * trace + 1e-12)
    return centre, jacobian(shares), jnp.sqrt(jnp.maximum(variance, 1e-12)), feet


def _effects(sys: System, base: int, inertia: Array) -> Array:
    """(nv,): 1, or far less for a light part that spins freely, such as a caster or a push rod."""
    s = sys.structure
    idle = ~s.dof_actuators.any(1) & ~s.jnt_limited[s.dof_jntid].astype(bool)
    share = 1 / jnp.maximum(_LIGHT * inertia * sys.dof_invweight0, 1.0)
    return jnp.where(idle & (s.dof_jntid != base), share**2, 1.0)


@kernel
def _weights(sys: System, qpos: Array, usual: Array) -> tuple[Array, ...]:
    """The arrays of `StandingWeights`, and the weights and Jacobians of its final terms."""
    s, model, up = sys.structure, pinned_model(sys), governor.upward(sys)
    bodies = place_bodies(model, at_position(model, qpos))
    masses, moment, inertia = composite_inertias(model, bodies)
    angular, linear = halves(bodies.kin.axes)
    momentum = masses[:, None] * linear + cross(angular, moment)
    angular_momentum = matvec(inertia, angular) + cross(moment, linear)
    has_weight = length(sys.gravity) > 0
    gravity = jnp.where(has_weight, length(sys.gravity), 1.0)
    on_hinges = np.isin(s.dof_jntid, s.topology.scalar[s.topology.is_hinge])
    torque_per_ctrl = sys.actuator_gainprm[:, 0] * sys.actuator_gear[:, 0]

    dofs, pose, effort = jnp.ones(s.nv), jnp.full(s.nv, usual), jnp.zeros(s.nu)
    weights, jacobians, footholds = [], [], []
    level = (np.eye(3) - outer(up, up)) * has_weight
    for base in standing_bases(s):
        first, size = s.jnt_dofadr[base], governor.size(sys, base)
        inside, mass = s.body_rootid[s.dof_bodyid] == s.jnt_bodyid[base], masses[first]
        support, of_support, width, feet = _support(model, bodies.kin, base, up, _SOLE * size)
        height = jnp.maximum((moment[first] / mass - support) @ up, _SOLE * size)

        velocity = cross(angular_momentum - cross(support, momentum), up) / (mass * height)
        capture = cat((momentum / mass - of_support).T, jnp.sqrt(height / gravity) * velocity.T)
        errors = capture * np.tile(inside, 2) / size, np.eye(3, 2 * s.nv, first)
        jacobians.append(level @ jnp.stack(errors))

        # A torque that nears the toppling moment lifts an edge of a narrow foot, which the linear
        # model cannot foresee. Without a price on it, the feedback of stiff servos diverges there.
        narrowness = clamp((_WIDE - width / height) / (_WIDE - _NARROW), 0.0, 1.0) * has_weight
        per_ctrl = s.dof_actuators[inside & on_hinges].any(0) * torque_per_ctrl
        effort += narrowness * (per_ctrl / (mass * gravity * height)) ** 2

        blend = jnp.stack([1 - narrowness, narrowness])
        weights.append(jnp.stack([blend @ np.array(_BALANCE_WEIGHTS), _PLACE_WEIGHT]))
        footholds.append(narrowness * level @ feet.transpose(0, 2, 1))

        dofs = jnp.where(inside, _effects(sys, base, mass * size**2), dofs)
        pose = jnp.where(inside, blend @ np.array(_POSE_WEIGHTS), pose)
    return dofs, pose, effort, jnp.stack(weights), jnp.stack(jacobians), jnp.concatenate(footholds)


def _balance_error(sys: System, state: State, ctrl: Array, params: tuple[State, Array]) -> Array:
    """The capture point's offset from the feet, to first order, and the base's level place."""
    goal, jacobian = params
    return jacobian @ manifold.difference(sys.structure, state, goal)[: 2 * sys.nv]


def _feet_error(sys: System, state: State, ctrl: Array, params: tuple[State, Array]) -> Array:
    """The level distances of the feet from their places at the goal, to first order."""
    goal, jacobian = params
    return jacobian @ manifold.difference(sys.structure, state, goal)[: sys.nv]


def standing_weights(sys: System, goal: State, usual: float) -> StandingWeights:
    """usual: the final weight of whatever is no part of a standing robot."""
    arrays = _weights(sys, goal.qpos, jnp.asarray(usual, float))
    dofs, final, effort, weights, jacobian, of_feet = arrays
    weights = jnp.broadcast_to(weights[..., None], jacobian.shape[:-1])
    balance = least_squares("balance", weights, _balance_error, (goal, jacobian))
    feet = least_squares("feet", _FEET_WEIGHT, _feet_error, (goal, of_feet))
    return StandingWeights(dofs, final, effort, balance + feet)
