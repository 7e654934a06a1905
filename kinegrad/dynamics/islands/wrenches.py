"""The contacts' wrenches on the bodies, in a form whose reverse-mode derivative takes linear time.

A loop that looks a body up has, in reverse, a cotangent for all bodies in every iteration. So all
that a contact needs of its two geoms is gathered before the loop, which reverses to one scatter.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.dynamics.collision import keys, narrow_phase
from kinegrad.dynamics.collision.shapes.geometry import PlacedGeom
from kinegrad.dynamics.constraint import contact_slots, friction_cones
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.smooth.kinematics import Kinematics, at_point
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import cat, halves, map_leading, rows, take
from kinegrad.numerics.linalg import matmul, matvec
from kinegrad.numerics.rotations import cross


class _MovingGeom(NamedTuple):
    pos: Array
    rot: Array
    size: Array
    origin: Array  # of its body
    twists: list[Array]  # its body's velocity and acceleration


def _moving_geoms(model: Model, kin: Kinematics, twists: list[Array]) -> _MovingGeom:
    def place(origin: Array, pos: Array, rot: Array, own_pos: Array, own_rot: Array) -> Any:
        return origin + pos + matvec(rot, own_pos), matmul(rot, own_rot)

    of_bodies = kin.origin, kin.pos, kin.rot, *twists
    origin, pos, rot, *twists = (rows(x, model.structure.geom_bodyid) for x in of_bodies)
    pos, rot = map_leading(place, origin, pos, rot, model.geom_pos, model.geom_rot)
    return _MovingGeom(pos, rot, model.geom_size, origin, twists)


def contact_wrenches(model: Model, kin: Kinematics, twists: list[Array], all_keys: Array) -> Array:
    """As `contact_slots.wrenches`, given the bodies' twists for `qvel` and for `qacc`."""
    s = model.structure

    def add(totals: Array, key: Array, geoms: Array, both: _MovingGeom) -> Array:
        pair, feature = keys.split(key)
        placed = (PlacedGeom(both.pos[k], both.rot[k], both.size[k], geoms[k]) for k in (0, 1))
        distance, pos, normal, hint = narrow_phase.rebuild_placed(s, pair, feature, *placed)
        frame, arms = contact_slots.contact_frame(normal, hint), pos - both.origin
        velocity, acceleration = (
            contact_slots.in_frame(s, frame, *(x[1] - x[0] for x in at_point(twist, arms)))
            for twist in both.twists
        )
        cone = contact_slots.friction_cone(model, pair, distance, velocity)
        local = friction_cones.force(s, cone, acceleration)
        force, torque = (matvec(frame.T, x) for x in halves(jnp.pad(local, (0, 6 - len(local)))))
        for geom, arm, sign in zip(geoms, arms, (-1, 1), strict=True):
            wrench, body = sign * cat(torque + cross(arm, force), force), take(s.geom_bodyid, geom)
            totals = totals.at[body].add(wrench, mode="drop", wrap_negative_indices=False)
        return totals

    geoms = map_leading(lambda key: take(s.contact_pairs[:, :2], keys.split(key)[0]), all_keys)
    of_slots = jax.tree.map(
        lambda x: x.at[geoms].get(mode="clip", wrap_negative_indices=False),
        _moving_geoms(model, kin, twists),
    )
    return loops.fold(keys.count(all_keys), add, jnp.zeros((s.nbody, 6)), all_keys, geoms, of_slots)
