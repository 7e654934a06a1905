"""Floating bases, and the contacts that may support one against a static load."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics.collision import detection
from kinegrad.dynamics.collision.keys import is_filled
from kinegrad.dynamics.constraint import contact_slots
from kinegrad.dynamics.model.enums import Disable, EqType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Kinematics, at_point
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import rows, take
from kinegrad.numerics.linalg import length

_REACH = 0.03  # a foot within this fraction of the robot's size of the ground counts as support


def floating_joints(s: Structure) -> np.ndarray:
    """(njnt,): free joints, and the undriven joints by which a planar model moves as a whole."""
    t, driven = s.topology, s.dof_actuators[s.jnt_dofadr].any(1)
    undriven_root = ~driven & (s.body_parentid[s.jnt_bodyid] == 0)
    slides = np.isin(np.arange(s.njnt), t.scalar[~t.is_hinge])
    siblings = (s.jnt_bodyid[:, None] == s.jnt_bodyid) & undriven_root
    planar = undriven_root & (siblings.sum(1) > 1) & (siblings & slides).any(1)
    floating: np.ndarray = planar | np.isin(np.arange(s.njnt), t.free)
    return floating


def _external_pairs(s: Structure) -> np.ndarray:
    """The geom pairs between different trees. Contact within one robot cannot support it."""
    first, second = s.body_rootid[s.geom_bodyid[s.contact_pairs[:, :2]]].T
    pairs: np.ndarray = s.contact_pairs[first != second]
    return pairs


def may_need_support(s: Structure) -> bool:
    """Whether contacts may be needed to hold a pose, because the actuators alone cannot."""
    return bool(len(_external_pairs(s))) and not is_fully_driven(s)


def is_fully_driven(s: Structure) -> bool:
    """Whether each joint has an actuator, or shares one with the joints that it mimics."""
    mimics = (s.eq_type == EqType.JOINT) & s.eq_active0.astype(bool) & (s.eq_obj2id >= 0)
    mimics &= s.enabled(Disable.CONSTRAINT | Disable.EQUALITY)
    group = np.arange(s.njnt)
    for first, second in zip(s.eq_obj1id[mimics], s.eq_obj2id[mimics], strict=True):
        group[group == group[first]] = group[second]
    driven = set(group[s.dof_jntid[s.dof_actuators.any(1)]])
    for tendon in np.flatnonzero(s.is_fixed_tendon & s.tendon_actuators.any(1)):
        if len(groups := set(group[s.wrap_objid[s.wrap_tendon == tendon]])) == 1:
            driven |= groups
    return set(group) <= driven


def _with_external_pairs(model: Model) -> Model:
    """The model with only the `_external_pairs`."""
    pairs = _external_pairs(model.structure)
    # Points that only nearly touch may outnumber the slots. The nearest are those that bear load.
    structure = dataclasses.replace(model.structure, contact_pairs=pairs, drops_contacts=True)
    return dataclasses.replace(model, structure=structure)


@library_kernel
def _near_contacts(model: Model, kin: Kinematics) -> Array:
    s, centres = model.structure, kin.origin + kin.com
    reach = _REACH * length(centres - rows(centres, s.body_rootid)).max()
    widened = dataclasses.replace(
        model, geom_margin=model.geom_margin + reach / 2, pair_margin=model.pair_margin + reach
    )
    return detection.detect(widened, kin)[0]


def support_contacts(model: Model, kin: Kinematics) -> tuple[Array, Array]:
    """Which contact slots touch or nearly touch, and their scaled Jacobians (slots, 3, nv)."""
    model = _with_external_pairs(model)
    keys = _near_contacts(*jax.lax.stop_gradient((model, kin)))
    return is_filled(keys), _jacobians(model, kin, keys)


def _jacobians(model: Model, kin: Kinematics, keys: Array) -> Array:
    """(slots, 3, nv): each Jacobian, normal first, times the root of its effective mass."""
    s = model.structure

    def jacobian(key: Array) -> Array:
        contact = contact_slots.rebuild(model, kin, jnp.zeros((s.nbody, 6)), key)[0]
        first, second = (take(s.topology.moves, body) for body in contact.bodies)
        motion = at_point(kin.axes, contact.pos - rows(kin.origin, s.dof_bodyid))[1]
        invweight = sum(take(model.body_invweight0[:, 0], body) for body in contact.bodies)
        return contact.frame @ motion.T * (second - first) / jnp.sqrt(invweight + 1e-12)

    def of_slot(key: Array) -> Array:
        return loops.only_if(is_filled(key), jacobian, key, otherwise=jnp.zeros_like)

    jacobians: Array = jax.lax.map(of_slot, keys)
    return jacobians
