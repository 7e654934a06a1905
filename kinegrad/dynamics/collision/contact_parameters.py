"""A contact's margin, friction, `solref` and `solimp`, by MuJoCo's rules.

They come from its explicit pair if it has one, else from the geom of higher priority, else from a
mix of both geoms. See "Contact parameters" in the chapter Modeling of MuJoCo's manual.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.softening import Softening
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import clamp, pick, rows, take

_MIN_FRICTION = 1e-5  # mjMINMU


class FrictionMix(IntEnum):
    """The members of mjtFricMix other than the default, which takes the maximum."""

    GEOMETRIC = 1
    MINIMUM = 2


class SolverMix(IntEnum):
    """The members of mjtSolMix other than the default, which takes the mean."""

    SERIES = 1


class ContactParameters(NamedTuple):
    friction: Array  # (5,): two sliding, one spinning and two rolling coefficients
    solref: Array
    solimp: Array
    solreffriction: Array  # zero, unless an explicit pair has its own


def _harmonic_mean(a: Array, b: Array) -> Array:
    return 2 * a * b / jnp.where(a + b > 0, a + b, 1.0)


def _stiffness_and_damping(solref: Array) -> tuple[Array, Array]:
    """For both formats: standard (time constant, damping ratio) and direct (-k, -b)."""
    standard = solref[0] > 0
    time_constant, damping_ratio = jnp.where(standard, solref, 1.0)
    stiffness = jnp.where(standard, (time_constant * damping_ratio) ** -2, -solref[0])
    return stiffness, jnp.where(standard, 2 / time_constant, -solref[1])


def _in_series(a: Array, b: Array) -> Array:
    """The `solref` of two compliant surfaces in series, where the softer one dominates."""
    (k_a, b_a), (k_b, b_b) = _stiffness_and_damping(a), _stiffness_and_damping(b)
    both_elastic = (k_a > 0) & (k_b > 0)
    safe_k_a, safe_k_b = jnp.where(both_elastic, k_a, 1.0), jnp.where(both_elastic, k_b, 1.0)
    stiffness = _harmonic_mean(safe_k_a, safe_k_b)
    weighted = safe_k_b * b_a / jnp.sqrt(safe_k_a) + safe_k_a * b_b / jnp.sqrt(safe_k_b)
    damping_ratio = weighted / (2 * (safe_k_a + safe_k_b))
    damping_without_spring = jnp.where(
        k_a > 0, b_b, jnp.where(k_b > 0, b_a, _harmonic_mean(b_a, b_b))
    )
    damping = jnp.where(
        both_elastic, 2 * jnp.sqrt(stiffness) * damping_ratio, damping_without_spring
    )
    standard = (a[0] > 0) & (b[0] > 0)
    as_standard = jnp.stack([2 / jnp.where(standard, damping, 1.0), damping_ratio])
    as_direct = -jnp.stack([jnp.where(both_elastic, stiffness, 0.0), damping])
    return jnp.where(standard, as_standard, as_direct)


def _mixed(model: Model, a: ContactParameters, b: ContactParameters) -> ContactParameters:
    friction = jnp.maximum(a.friction, b.friction)
    if model.structure.fricmix == FrictionMix.MINIMUM:
        friction = jnp.minimum(a.friction, b.friction)
    elif model.structure.fricmix == FrictionMix.GEOMETRIC:
        friction = jnp.sqrt(clamp(a.friction * b.friction, _MIN_FRICTION**2, jnp.inf))
    standard = (a.solref[0] > 0) & (b.solref[0] > 0)
    solref = jnp.where(standard, (a.solref + b.solref) / 2, jnp.minimum(a.solref, b.solref))
    solimp = (a.solimp + b.solimp) / 2
    if model.structure.solmix == SolverMix.SERIES:
        solref = _in_series(a.solref, b.solref)
        solimp = solimp.at[:2].set(_harmonic_mean(a.solimp[:2], b.solimp[:2]))
    return ContactParameters(friction, solref, solimp, a.solreffriction)


def _is_softened(s: Structure, first: Array, second: Array) -> Array:
    """Whether a `Softening` applies, which it does only between different kinematic trees."""
    roots = (take(s.body_rootid[s.geom_bodyid], geom) for geom in (first, second))
    return jnp.not_equal(*roots)


def contact_margin(model: Model, first: Array, second: Array, explicit: Array) -> Array:
    """() [m], for two geoms. `explicit` is the number of their explicit pair, or -1."""
    s, margin = model.structure, take(model.geom_margin, first) + take(model.geom_margin, second)
    if len(model.pair_margin):
        margin = jnp.where(explicit < 0, margin, take(model.pair_margin, explicit))
    if softening := s.motion_softening:
        margin += jnp.where(_is_softened(s, first, second), softening.margin, 0.0)
    return margin


def margin_bound(model: Model, geom: Array) -> Array:
    """() [m]: no pair's `contact_margin` exceeds the sum of this for its two geoms."""
    s, bound = model.structure, jnp.maximum(take(model.geom_margin, geom), 0.0)
    if len(model.pair_margin):
        is_named = np.isin(np.arange(s.ngeom), s.contact_pairs[s.contact_pairs[:, 3] >= 0, :2])
        bound = jnp.maximum(
            bound, jnp.where(take(is_named, geom), model.pair_margin.max() / 2, 0.0)
        )
    return bound + max(s.motion_softening.margin, 0.0) / 2 if s.motion_softening else bound


def _apply_softening(softening: Softening, hard: ContactParameters) -> ContactParameters:
    solref, solimp = hard.solref, hard.solimp
    if softening.time is not None:
        solref = jnp.array([softening.time, 1.0], solref.dtype)
    for k, value in ((0, softening.impedance), (2, softening.width)):
        solimp = solimp if value is None else solimp.at[k].set(value)
    return hard._replace(solref=solref, solimp=solimp)


def contact_parameters(
    model: Model, first: Array, second: Array, explicit: Array
) -> ContactParameters:
    """The parameters for two geoms. `explicit` is the number of their explicit pair, or -1."""

    def of_geom(geom: Array) -> ContactParameters:
        friction = rows(take(model.geom_friction, geom), np.array([0, 0, 1, 2, 2]))
        return ContactParameters(
            friction, take(model.geom_solref, geom), take(model.geom_solimp, geom), jnp.zeros(2)
        )

    a, b, priority = of_geom(first), of_geom(second), model.structure.geom_priority
    priority_difference = take(priority, first) - take(priority, second)
    parameters = pick(
        priority_difference == 0, _mixed(model, a, b), pick(priority_difference > 0, a, b)
    )
    if len(model.pair_margin):
        of_pairs = (
            model.pair_friction,
            model.pair_solref,
            model.pair_solimp,
            model.pair_solreffriction,
        )
        parameters = pick(
            explicit < 0, parameters, ContactParameters(*(take(x, explicit) for x in of_pairs))
        )
    if softening := model.structure.motion_softening:
        parameters = pick(
            _is_softened(model.structure, first, second),
            _apply_softening(softening, parameters),
            parameters,
        )
    return parameters._replace(friction=clamp(parameters.friction, _MIN_FRICTION, jnp.inf))
