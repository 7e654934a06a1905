"""The Jacobian of each contact's wrench in the poses, velocities and accelerations of its bodies.

It has a fixed size, whatever the number of dofs, and comes from automatic differentiation in two
short loops: one over the ways to move a geom, and one over the inputs of the force law.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision import keys, narrow_phase
from kinegrad.dynamics.collision.shapes.geometry import ContactPoints
from kinegrad.dynamics.constraint import contact_slots, friction_cones
from kinegrad.dynamics.jacobians.spatial import cross_motion, shifted
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Kinematics, at_point, body_twists
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import cat, halves, jit, take
from kinegrad.numerics.linalg import matmul, matvec
from kinegrad.numerics.rotations import cross, skew

# The inputs of a contact's wrench: a displacement of its main body, which carries the body's motion
# along, a change in that body's velocity or in its J qacc, and a displacement of the other body.
_POSE, _VELOCITY, _ACCELERATION, _OTHER_POSE = range(4)


class ContactJacobian(NamedTuple):
    """The wrench of one contact on its *main* body, about that body's origin, and its derivatives.

    The main body is one that can move. If the other cannot, the contact is *anchored*, and has no
    derivative in the other's pose.
    """

    main: Array
    other: Array  # 0 if the contact is anchored
    wrench: Array
    derivatives: Array  # (inputs, 6, 6): the wrench's rate for each unit twist of each input


class ContactJacobians(NamedTuple):
    slots: ContactJacobian  # with a leading axis
    filled: Array  # the number of slots in use


def can_couple(s: Structure) -> bool:
    """Whether two moving bodies can touch."""
    return bool(s.topology.carrier[s.geom_bodyid[s.contact_pairs[:, :2]]].all(1).any())


def can_anchor(s: Structure) -> bool:
    """Whether a moving body can touch a fixed one."""
    return not s.topology.carrier[s.geom_bodyid[s.contact_pairs[:, :2]]].all()


def _point_and_rates(
    model: Model, kin: Kinematics, key: Array, origin: Array
) -> tuple[ContactPoints, ContactPoints]:
    """A contact point, and its rates (6, ...) for each unit twist of the second geom."""
    s, (pair, feature) = model.structure, keys.split(key)
    a, b = (narrow_phase.place_geom(model, kin, geom) for geom in take(s.contact_pairs, pair)[:2])

    def of_collider(rebuild: Callable[..., ContactPoints]) -> tuple[ContactPoints, ContactPoints]:
        def point(pos: Array, rot: Array) -> ContactPoints:
            return rebuild(a, b._replace(pos=pos, rot=rot), feature)

        def along(twist: Array) -> Any:
            omega, velocity = at_point(twist, b.pos - origin)
            return jax.jvp(point, (b.pos, b.rot), (velocity, matmul(skew(omega), b.rot)))

        points, rates = loops.map_rows(along, jnp.eye(6))
        return jax.tree.map(lambda x: x[0], points), rates

    # The loop is inside the switch, or else each collider's invariant part would be hoisted out.
    branches = [functools.partial(of_collider, rebuild) for rebuild in narrow_phase.rebuilders(s)]
    result: tuple[ContactPoints, ContactPoints]
    result = jax.lax.switch(take(narrow_phase.colliders_of(s)[1], pair), branches)
    return result


def _rigid_rate(point: ContactPoints, twist: Array, origin: Array) -> ContactPoints:
    """The rate of a contact point whose geoms both move with this twist."""
    omega, velocity = at_point(twist, point.pos - origin)
    normal, tangent = cross(omega, point.normal), cross(omega, point.tangent)
    return ContactPoints(jnp.zeros(()), velocity, normal, tangent)


def _contact_jacobian(model: Model, kin: Kinematics, twists: Array, key: Array) -> ContactJacobian:
    """`twists` (nbody, 2, 6) are the bodies' velocities and accelerations."""
    s, pair = model.structure, keys.split(key)[0]
    carriers = s.topology.carrier[s.geom_bodyid]
    first, second = (take(carriers, geom) for geom in take(s.contact_pairs, pair)[:2])
    main, other = jnp.maximum(first, second), jnp.minimum(first, second)
    origin, of_main, of_other = take(kin.origin, main), take(twists, main), jnp.zeros((2, 6))
    if can_couple(s):
        of_other = shifted(take(twists, other), origin - take(kin.origin, other))
    point, rates = _point_and_rates(model, kin, key, origin)

    def wrench(point: ContactPoints, relative: Array) -> Array:
        frame = contact_slots.contact_frame(point.normal, point.tangent)
        frame, arm = jnp.where(first > second, -frame, frame), point.pos - origin
        velocity, acceleration = contact_slots.in_frame(s, frame, *at_point(relative, arm))
        cone = contact_slots.friction_cone(model, pair, point.distance, velocity)
        local = friction_cones.force(s, cone, acceleration)
        force, torque = matvec(frame.T, jnp.stack(halves(jnp.pad(local, (0, 6 - len(local))))))
        return cat(torque + cross(arm, force), force)

    @jit
    def push(d_point: ContactPoints, d_relative: Array) -> Any:
        return jax.jvp(wrench, (point, of_main - of_other), (d_point, d_relative))

    def displace(kind: Array, axis: Array) -> Any:
        moves_main, twist = kind == _POSE if can_couple(s) else True, take(jnp.eye(6), axis)

        def rate(rigid: Array, of_second: Array) -> Array:
            """Moving the first geom is moving both, and then moving the second one back."""
            own = take(of_second, axis)
            return jnp.where(moves_main == (first > second), rigid - own, own)

        d_point = jax.tree.map(rate, _rigid_rate(point, twist, origin), rates)
        return push(d_point, cross_motion(twist, jnp.where(moves_main, of_main, -of_other)))

    def speed_up(kind: Array, axis: Array) -> Any:
        changes = np.array([[_VELOCITY], [_ACCELERATION]]) == kind
        return push(loops.zeros(point), jnp.where(changes, take(jnp.eye(6), axis), 0.0))

    def along(kind: Array, axis: Array) -> Any:
        return jax.lax.cond((kind == _POSE) | (kind == _OTHER_POSE), displace, speed_up, kind, axis)

    count = 4 if can_couple(s) else 3
    directions = np.divmod(np.arange(6 * count, dtype=np.int32), 6)
    used = jnp.where(other > 0, 6 * count, 6 * _OTHER_POSE).astype(jnp.int32)
    values, derivatives = loops.each(used, along, *map(jnp.asarray, directions))
    return ContactJacobian(main, other, values[0], derivatives.reshape(count, 6, 6))


def contact_jacobians(
    model: Model, kin: Kinematics, qvel: Array, qacc: Array, all_keys: Array
) -> ContactJacobians:
    """The Jacobians of the contacts with these keys, at the solution `qacc`."""
    s, filled = model.structure, keys.count(all_keys)
    twists = jnp.stack([body_twists(s, kin, rates) for rates in (qvel, qacc)], 1)
    of_slot = functools.partial(_contact_jacobian, model, kin, twists)
    return ContactJacobians(loops.each(filled, of_slot, all_keys), filled)
