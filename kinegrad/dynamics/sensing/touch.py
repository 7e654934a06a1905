"""MuJoCo's touch sensor: the sum of the normal forces of the contacts in a site's zone.

A contact counts if the ray from it along the normal, away from the site's body, meets the site.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.keys import count
from kinegrad.dynamics.constraint import contact_slots
from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Kinematics, body_twists
from kinegrad.numerics import loops
from kinegrad.numerics.linalg import dot, matvec
from kinegrad.numerics.rotations import cross, to_matrix

_X, _Y, _Z = np.eye(3)


def _ray_hits_quadrics(start: Array, ray: Array, *quadrics: np.ndarray) -> Array:
    """Whether the ray meets the intersection of the quadrics |scale * x| <= 1 of these scales."""
    enters, leaves = jnp.zeros(()), jnp.array(jnp.inf)
    for scale in quadrics:
        p, d = start * scale, ray * scale
        a = dot(d, d) + 1e-20  # a parallel ray is inside for ever, or never
        middle, discriminant = -dot(p, d) / a, dot(p, d) ** 2 - a * (dot(p, p) - 1)
        half_chord = jnp.where(discriminant >= 0, jnp.sqrt(jnp.abs(discriminant)) / a, -jnp.inf)
        enters, leaves = (
            jnp.maximum(enters, middle - half_chord),
            jnp.minimum(leaves, middle + half_chord),
        )
    return enters <= leaves


def _ray_hits_triangles(triangles: np.ndarray, start: Array, ray: Array) -> Array:
    """Whether the ray passes through one of these triangles (n, 3, 3), from either side.

    It does if it lies in the cone from its start to the triangle's vertices. The cone is widened by
    the rounding error, so that no ray slips between two triangles.
    """

    def test_triangle(hit: Array, corners: Array) -> tuple[Array, None]:
        a, b, c = arms = corners - start
        volumes = jnp.stack([dot(cross(*edge), ray) for edge in ((a, b), (b, c), (c, a))])
        side, rounding = jnp.sign(volumes.sum()), np.finfo(ray.dtype).eps * jnp.sum(arms * arms)
        inside = jnp.all(side * volumes >= -rounding) & (jnp.abs(volumes.sum()) > 4 * rounding)
        return hit | (inside & (side * dot(a, cross(b - a, c - a)) >= 0)), None

    return jax.lax.scan(test_triangle, jnp.array(False), jnp.asarray(triangles))[0]


def _ray_hits_site(s: Structure, site: int, start: Array, ray: Array) -> Array:
    kind, size = s.site_type[site], s.site_size[site]
    if kind == GeomType.MESH:  # its faces, not its hull
        mesh = s.site_dataid[site]
        faces = s.mesh_face[s.mesh_faceadr[mesh] :][: s.mesh_facenum[mesh]]
        mesh_from_site = to_matrix(jnp.asarray(s.mesh_quat[mesh], float)).T
        start, ray = (matvec(mesh_from_site, x) for x in (start - s.mesh_pos[mesh], ray))
        return _ray_hits_triangles(s.mesh_vert[s.mesh_vertadr[mesh] + faces], start, ray)
    if kind == GeomType.BOX:
        return _ray_hits_quadrics(start, ray, *np.diag(1 / size))
    if kind in (GeomType.SPHERE, GeomType.ELLIPSOID):
        return _ray_hits_quadrics(
            start, ray, 1 / (size if kind == GeomType.ELLIPSOID else size[[0, 0, 0]])
        )
    hit = _ray_hits_quadrics(start, ray, (_X + _Y) / size[0], _Z / size[1])
    for end in (size[1], -size[1]) if kind == GeomType.CAPSULE else ():
        hit |= _ray_hits_quadrics(start - end * _Z, ray, np.ones(3) / size[0])
    return hit


def normal_force(
    model: Model,
    kin: Kinematics,
    qvel: Array,
    qacc: Array,
    keys: Array,
    site: int,
    position: Array,
    rot: Array,
) -> Array:
    """() [N]: the reading of a touch sensor on `site`, which has this position and rotation."""
    s, body = model.structure, model.structure.site_bodyid[site]
    if not len(keys):
        return jnp.zeros(())
    twists = body_twists(s, kin, qvel), body_twists(s, kin, qacc)

    def sensed_force(key: Array) -> Array:
        contact, force = contact_slots.force_in_frame(model, kin, twists, key)
        outward = jnp.where(contact.bodies[1] == body, -contact.frame[0], contact.frame[0])
        local = (matvec(rot.T, x) for x in jax.lax.stop_gradient((contact.pos - position, outward)))
        inside = _ray_hits_site(s, site, *local)
        return jnp.where(jnp.any(contact.bodies == body) & inside, force[0], 0.0)

    return loops.fold(
        count(keys), lambda total, key: total + sensed_force(key), jnp.zeros(()), keys
    )
