"""The moment arms of adhesion actuators, which pull along the normals of their body's contacts."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision import detection, keys
from kinegrad.dynamics.constraint import contact_slots
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.smooth.kinematics import Kinematics
from kinegrad.numerics import loops


def moments(model: Model, kin: Kinematics, ids: np.ndarray) -> Array:
    """(n, nv), for these actuators. Each shares its force among its contacts, in the gap too."""
    s, bodies = model.structure, model.structure.actuator_trnid[ids, 0]
    involved = np.isin(s.geom_bodyid[s.contact_pairs[:, :2]], bodies).sum(1) > 0
    if not involved.any():
        return jnp.zeros((len(ids), s.nv))
    model, found, validity = detection.within_gaps(model, kin, involved)

    def add(totals: tuple[Array, Array], key: Array) -> tuple[Array, Array]:
        contact = contact_slots.locate(model, kin, key)
        is_own = 1.0 * jnp.any(contact.bodies == bodies[:, None], 1)
        normal = contact_slots.jacobian(s, kin, contact)[0]
        return totals[0] - is_own[:, None] * normal, totals[1] + is_own

    zeros = jnp.zeros((len(ids), s.nv)), jnp.zeros(len(ids))
    total, count = loops.fold(keys.count(found), add, zeros, found)
    return total * (validity / jnp.maximum(count, 1))[:, None]
