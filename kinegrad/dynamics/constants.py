"""What `mj_setConst` derives from the other parameters, and its derivative.

These are the inverse weights, which approximate the diagonal of J M^-1 J' at `qpos0` and scale the
softness of constraints, the acceleration under a unit of each actuator's force, which scales
muscles, the added masses in a fluid, and the anchors and relative poses of equalities.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import library_kernel, partial_jvp
from kinegrad.dynamics.constraint import equalities
from kinegrad.dynamics.model import mechanisms
from kinegrad.dynamics.model.enums import TrnType
from kinegrad.dynamics.model.parameters import Model, Parameters, pinned_model
from kinegrad.dynamics.model.simple_bodies import SIMPLE_SLIDER, is_simple
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.model.topology import span
from kinegrad.dynamics.smooth import ellipsoid_fluid, tendons
from kinegrad.dynamics.smooth.actuation.transmissions import transmissions
from kinegrad.dynamics.smooth.bodies import place_bodies
from kinegrad.dynamics.smooth.kinematics import at_position, point_jacobians
from kinegrad.dynamics.smooth.mass_matrix import crba
from kinegrad.numerics.arrays import map_leading, rows
from kinegrad.numerics.linalg import dot, length, spd_solve

DERIVED = (
    "dof_invweight0",
    "body_invweight0",
    "tendon_invweight0",
    "actuator_acc0",
    "eq_data",
    "geom_fluid",
)
SOURCES = (
    *("qpos0", "body_pos", "body_quat", "body_ipos", "body_iquat", "body_mass", "body_inertia"),
    *("jnt_pos", "jnt_axis", "dof_armature", "actuator_armature", "actuator_gear"),
    *("wrap_prm", "tendon_armature", "eq_data"),
)


def sources(s: Structure, *derived: str) -> tuple[str, ...]:
    """The fields from which these are derived. By default, any of `DERIVED`."""
    of_tendons = ("site_pos",) * tendons.has_spatial(s)
    of_tendons += ("geom_pos", "geom_quat", "geom_size") * bool(len(tendons.wrapped_entries(s)))
    on_sites = bool(np.isin(s.actuator_trntype, (TrnType.SITE, TrnType.SLIDERCRANK)).any())
    of_actuators = ("site_pos", "site_quat", "actuator_cranklength") * on_sites
    by_field = dict.fromkeys(DERIVED, (*SOURCES, *of_tendons))
    by_field["actuator_acc0"] += of_actuators
    by_field["geom_fluid"] = ("geom_fluid", "geom_size") * bool(s.geom_ellipsoid.any())
    return tuple(dict.fromkeys(name for field in derived or DERIVED for name in by_field[field]))


def _derive_by_mechanism(model: Model) -> dict[str, Array]:
    s = model.structure
    parts = [
        (x, map_leading(_derive, mechanisms.members(x, model))) for x in mechanisms.families(s)
    ]
    return {
        name: mechanisms.gather(s, name.partition("_")[0], ((x, y[name]) for x, y in parts))
        for name in DERIVED
        if name != "geom_fluid"
    } | {"geom_fluid": model.geom_fluid}  # which no scene that is split uses


def _derive(model: Model) -> dict[str, Array]:
    s, t = model.structure, model.structure.topology
    if mechanisms.is_split(s):
        return _derive_by_mechanism(model)
    reference = at_position(model, model.qpos0)
    bodies = place_bodies(model, reference)
    inverse_mass = spd_solve(crba(model, bodies), jnp.eye(s.nv))

    def inverse_weight(jacobian: Array) -> Array:
        return dot(jacobian @ inverse_mass, jacobian)

    averaging = np.eye(s.nv)  # over the three dofs of each 3D rotation or translation
    for dofs in (*t.quat_dof, *span(s.jnt_dofadr[t.free], 3)):
        averaging[np.ix_(dofs, dofs)] = 1 / 3
    jacobians = point_jacobians(s, bodies.kin, np.arange(s.nbody), bodies.kin.com)
    rotational, translational = (inverse_weight(jacobian.mT).mean(1) for jacobian in jacobians)

    # MuJoCo takes a lone body on aligned slides to be a point mass, without its armature.
    is_point_mass = (s.body_simple == SIMPLE_SLIDER) & is_simple(model)
    inverse_point_mass = 1 / jnp.where(is_point_mass, model.body_mass, 1.0)
    of_dofs = jnp.where(
        is_point_mass[s.dof_bodyid],
        rows(inverse_point_mass, s.dof_bodyid),
        averaging @ jnp.diag(inverse_mass),
    )
    return {
        "dof_invweight0": of_dofs,
        "body_invweight0": jnp.stack(
            [jnp.where(is_point_mass, inverse_point_mass, translational), rotational], 1
        ),
        "tendon_invweight0": inverse_weight(tendons.paths(model, reference).moment),
        "actuator_acc0": length(transmissions(model, reference, bodies.kin).moment @ inverse_mass),
        "geom_fluid": ellipsoid_fluid.with_added_inertia(model),
        "eq_data": equalities.eq_data_at_rest(model, reference),
    }


@library_kernel
def derive_constants(sys: Parameters) -> dict[str, Any]:
    """The fields `DERIVED`, computed afresh from their sources."""
    return _derive(pinned_model(sys))


def _stored(model: Model) -> dict[str, Any]:
    return {name: getattr(model, name) for name in DERIVED}


def _stored_jvp(args: Any, result: Any, tangents: Any) -> Any:
    if all(getattr(tangents[0], name) is None for name in sources(args[0].structure)):
        return dict.fromkeys(DERIVED)
    return partial_jvp(_derive, args, tangents)


_stored_with_tangents = library_kernel(_stored, jvp=_stored_jvp)


def resolve(sys: Parameters) -> Model:
    """`sys` as the physics reads it.

    Derived fields keep their stored values, but take their tangents from their sources. The
    gradient with respect to a whole `System` is then the same as that through `replace`.
    """
    model = pinned_model(sys)
    return dataclasses.replace(model, **_stored_with_tangents(model))
