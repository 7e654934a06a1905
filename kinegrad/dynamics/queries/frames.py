"""Positions, velocities and rigid-body terms. All are differentiable to any order.

Results are in the world frame and SI units. A body or site is given by its name or number. A
trajectory or a batch of states gives results with the same leading axes.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics.forward import configuration_of
from kinegrad.dynamics.model.parameters import pinned_model
from kinegrad.dynamics.model.state import State, checked
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.smooth import kinematics
from kinegrad.dynamics.smooth.bodies import place_bodies, subtree_mean
from kinegrad.dynamics.smooth.kinematics import Configuration, at_position
from kinegrad.dynamics.smooth.mass_matrix import crba
from kinegrad.dynamics.smooth.rnea import rnea
from kinegrad.dynamics.system import System
from kinegrad.numerics import rotations
from kinegrad.numerics.arrays import jit
from kinegrad.numerics.linalg import matvec

Name = str | int


def body_position(sys: System, state: State, body: Name) -> Array:
    """(3,) [m]: the origin of the body's frame in the world, as `xpos`.

    body: a name or a number. As for every query of a body, a site or a centre of mass, a trajectory
    or a batch of states gives a result with the same leading axes.
    """
    return _query(sys, state, "body", body, "position")


def body_orientation(sys: System, state: State, body: Name) -> Array:
    """(4,): the quaternion (w, x, y, z) of the body's frame in the world, as `xquat`."""
    return _query(sys, state, "body", body, "orientation")


def body_velocity(sys: System, state: State, body: Name) -> Array:
    """(3,) [m/s]: the velocity of the origin of the body's frame, in world axes."""
    return _query(sys, state, "body", body, "velocity")


def body_angular_velocity(sys: System, state: State, body: Name) -> Array:
    """(3,) [rad/s]: the angular velocity of the body, in world axes."""
    return _query(sys, state, "body", body, "spin")


def site_position(sys: System, state: State, site: Name) -> Array:
    """(3,) [m]: the place in the world of the site with this name or number, as `site_xpos`."""
    return _query(sys, state, "site", site, "position")


def site_orientation(sys: System, state: State, site: Name) -> Array:
    """(4,): the quaternion (w, x, y, z) of the site's frame in the world."""
    return _query(sys, state, "site", site, "orientation")


def site_velocity(sys: System, state: State, site: Name) -> Array:
    """(3,) [m/s]: the velocity of `site_position`, in world axes."""
    return _query(sys, state, "site", site, "velocity")


def site_angular_velocity(sys: System, state: State, site: Name) -> Array:
    """(3,) [rad/s]: the angular velocity of the site, in world axes."""
    return _query(sys, state, "site", site, "spin")


def center_of_mass(sys: System, state: State, body: Name = 0) -> Array:
    """(3,) [m]: the centre of mass of this body and all below it, in the world, as `subtree_com`.

    By default, that of the whole model.
    """
    return _query(sys, state, "body", body, "com")


def center_of_mass_velocity(sys: System, state: State, body: Name = 0) -> Array:
    """(3,) [m/s]: the velocity of `center_of_mass`, in world axes."""
    return _query(sys, state, "body", body, "com_velocity")


def of_frame(sys: System, state: State, name: str, quantity: str) -> Array:
    """The "position", "orientation", "velocity" or "spin" (angular velocity) of a named frame.

    The name is looked up among the sites, then the bodies, then the geoms.
    """
    known = {kind: sys.structure.names[kind] for kind in ("site", "body", "geom")}
    for kind, names in known.items():
        if name and name in names:
            return _query(sys, state, kind, name, quantity)
    choices = (*known["site"], *known["body"][1:], *known["geom"])
    raise checks.unknown_name("site or body", name, dict.fromkeys(choices))


@jit
def body_poses(sys: System, states: State) -> tuple[Array, Array]:
    """`xpos` (T, nbody, 3) and `xquat` (T, nbody, 4) along a trajectory."""
    return jax.vmap(lambda x: _body_poses(sys, configuration_of(checked(sys.structure, x))))(states)


@library_kernel
def _body_poses(sys: System, configuration: Configuration) -> tuple[Array, Array]:
    model = pinned_model(sys)
    kin = kinematics.kinematics(model, configuration)
    return kin.origin + kin.pos, kinematics.body_quaternions(model, configuration)


def mass_matrix(sys: System, qpos: ArrayLike) -> Array:
    """(nv, nv) [kg, kg m, kg m²]: the joint-space inertia at `qpos` (nq,), armature included."""
    check_system(sys)
    return _mass_matrix(sys, checks.as_floats("qpos", qpos, (sys.nq,)))


def inverse_dynamics(sys: System, qpos: ArrayLike, qvel: ArrayLike, qacc: ArrayLike) -> Array:
    """(nv,) [N, N m]: M qacc + bias. Armature counts; passive and constraint forces do not.

    qpos (nq,) and qvel (nv,) are as in a `State`. qacc (nv,) [m/s², rad/s²] is the rate of `qvel`.
    """
    check_system(sys)
    rates = (checks.as_floats(name, x, (sys.nv,)) for name, x in (("qvel", qvel), ("qacc", qacc)))
    return _inverse_dynamics(sys, checks.as_floats("qpos", qpos, (sys.nq,)), *rates)


@library_kernel
def _mass_matrix(sys: System, qpos: Array) -> Array:
    model = pinned_model(sys)
    return crba(model, place_bodies(model, at_position(model, qpos)))


@library_kernel
def _inverse_dynamics(sys: System, qpos: Array, qvel: Array, qacc: Array) -> Array:
    model = pinned_model(sys)
    bodies = place_bodies(model, at_position(model, qpos))
    external = jnp.zeros((sys.nbody, 6))
    return rnea(model, bodies, qvel, qacc, external, model.gravity)


def _query(sys: System, state: State, kind: str, name: Name, quantity: str) -> Array:
    check_system(sys, state)
    return _evaluate_states(
        sys, state, _FrameQuery(kind, sys.structure.index(kind, name), quantity)
    )


@jax.tree_util.register_static
class _FrameQuery(tuple[str, int, str]):
    def __new__(cls, kind: str, index: int, quantity: str) -> _FrameQuery:
        return super().__new__(cls, (kind, index, quantity))


def over_states(sys: System, states: State, query: Callable[[State], Array]) -> Array:
    """`query`, mapped over any leading axes."""

    def one(state: State) -> Array:
        return query(checked(sys.structure, state))

    batched: Callable[[State], Array] = one
    for _ in jnp.shape(states.time):
        batched = jax.vmap(batched)
    return batched(states)


@jit
def _evaluate_states(sys: System, states: State, query: _FrameQuery) -> Array:
    return over_states(sys, states, lambda x: _evaluate(sys, configuration_of(x), x.qvel, query))


@library_kernel
def _evaluate(sys: System, configuration: Configuration, qvel: Array, query: _FrameQuery) -> Array:
    (kind, index, quantity), s, model = query, sys.structure, pinned_model(sys)
    body = index if kind == "body" else getattr(s, f"{kind}_bodyid")[index]
    if quantity == "orientation":
        quat = kinematics.body_quaternions(model, configuration)[body]
        if kind == "body":
            return quat
        return rotations.multiply(quat, getattr(model, f"{kind}_quat")[index])
    kin = kinematics.kinematics(model, configuration)
    twists = kinematics.body_twists(s, kin, qvel)
    if quantity == "com":
        return subtree_mean(model, index, kin.origin + kin.com)
    if quantity == "com_velocity":
        return subtree_mean(model, index, kinematics.at_point(twists, kin.com)[1])
    point = kin.pos[body]
    if kind != "body":
        point += matvec(kin.rot[body], getattr(model, f"{kind}_pos")[index])
    if quantity == "position":
        return jnp.add(kin.origin[body], point)
    angular_velocity, velocity = kinematics.at_point(twists[body], point)
    return velocity if quantity == "velocity" else angular_velocity
