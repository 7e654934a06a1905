"""The entries of parameters that must stay zero, because `load` would refuse any other value."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from kinegrad.dynamics.model.enums import Disable, WrapType
from kinegrad.dynamics.model.structure import Structure
from kinegrad.errors import UnsupportedError
from kinegrad.numerics.jax_shims import is_tracer

TENDON_FORCES = tuple(
    f"tendon_{name}"
    for name in ("stiffness", "stiffnesspoly", "damping", "dampingpoly", "armature", "frictionloss")
)


class Forbidden(NamedTuple):
    entries: np.ndarray  # broadcasts to the field's shape
    reason: str  # follows the field's name in an error
    is_read: bool = True  # whether the physics reads them. If not, they may be traced.


def forbidden_entries(s: Structure) -> dict[str, Forbidden]:
    """By field, the entries that must stay zero in a model of this structure."""
    forbidden: dict[str, Forbidden] = {}
    everywhere = np.array(True)
    for name, has, reason in (
        ("geom_fluid", s.geom_ellipsoid[:, None], 'a geom that had no fluidshape="ellipsoid"'),
        ("actuator_delay", s.actuator_delayed, "an actuator that had no delay"),
        ("sensor_delay", s.sensor_delayed | ~s.sensor_readable, "a sensor that had no delay"),
    ):
        forbidden[name] = Forbidden(~has, f"must stay 0 for {reason} at load.", is_read=False)
    round_geom = np.isin(s.wrap_type, (WrapType.SPHERE, WrapType.CYLINDER))
    if (wraps := np.isin(np.arange(s.ntendon), s.wrap_tendon[round_geom])).any():
        reason = "must stay 0 on a tendon that wraps a geom, as in MuJoCo."
        forbidden["tendon_armature"] = Forbidden(wraps, reason)
        forbidden["actuator_armature"] = Forbidden(wraps @ s.tendon_actuators, reason)
    if s.ntendon and (wrapped := ~s.is_simulated_tendon).any():
        tendon = wrapped.argmax()
        reason = (
            f"must stay 0 for a tendon with a spool, a chain of geoms or a capstan, as "
            f"'{s.names['tendon'][tendon] or tendon}' has. Lead it through sites and single geoms."
        )
        for name in TENDON_FORCES:
            entries = wrapped | (wraps & (name == "tendon_armature"))
            forbidden[name] = Forbidden(
                entries[:, None] if name.endswith("poly") else entries, reason
            )
    if s.noslip and not s.noslip_sweeps and s.enabled(Disable.CONSTRAINT | Disable.FRICTIONLOSS):
        reason = "needs the flag primalnoslip turned off at load."
        names = ("dof_frictionloss", "tendon_frictionloss")
        forbidden |= dict.fromkeys(names, Forbidden(everywhere, reason))
    return forbidden


def check_allowed(name: str, value: Any, forbidden: Forbidden) -> None:
    """Raise if a forbidden entry is not zero, or if it is traced and so cannot be examined."""
    if is_tracer(value) and forbidden.is_read:
        raise UnsupportedError(f"{name} cannot be traced: it {forbidden.reason}")
    if not is_tracer(value) and np.any(forbidden.entries & (np.asarray(value) != 0)):
        raise UnsupportedError(f"{name} {forbidden.reason}")
