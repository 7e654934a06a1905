"""What force and torque sensors measure: the wrench with which a parent holds up its subtree.

As in `mj_rnePostConstraint`, contacts, connects, welds and `xfrc_applied` count as external loads.
Tendons, actuators and fluids do not, so the parent seems to supply what they do.
"""

from __future__ import annotations

from jax import Array

from kinegrad.dynamics.constraint import equalities
from kinegrad.dynamics.constraint.rows import constraint_rows
from kinegrad.dynamics.forward import configuration_of
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.smooth.bodies import place_bodies, subtree
from kinegrad.dynamics.smooth.rnea import newton_euler
from kinegrad.numerics.arrays import cat, halves, rows
from kinegrad.numerics.rotations import cross


def body_loads(model: Model, state: State, qacc: Array, soft_qacc: Array, contacts: Array) -> Array:
    """(nbody, 6): the torque about its origin and the force that each body needs from its joints.

    soft_qacc: from before any noslip pass. contacts: their wrenches, in the same layout.
    """
    configuration = configuration_of(state)
    bodies = place_bodies(model, configuration)
    force, torque = newton_euler(model, bodies, state.qvel, qacc, state.xfrc_applied, model.gravity)
    loads = cat(torque + cross(bodies.kin.com, force), force) - contacts
    held = constraint_rows(model, configuration, state.qvel, state.eq_active).equalities
    if len(held.low):
        forces = held.clamped(held.unclamped_force(soft_qacc))
        loads -= equalities.attachment_wrenches(model, configuration, forces)
    return loads


def at_point(model: Model, origins: Array, loads: Array, body: int, point: Array) -> Array:
    """(6,): the torque about this point of the world, and the force, on a body's subtree."""
    members = subtree(model.structure, body)
    torque, force = halves(rows(loads, members))
    return cat(torque + cross(rows(origins, members) - point, force), force).sum(0)
