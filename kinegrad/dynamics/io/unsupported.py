"""Find what a model uses that would change its motion, and that kinegrad lacks."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

import mujoco
import numpy as np

from kinegrad.dynamics.collision.pairs import pair_table
from kinegrad.dynamics.model.enums import Disable, EqType, GeomType, JointType, TrnType
from kinegrad.dynamics.model.parameters import OPTIONS
from kinegrad.dynamics.model.structure import INTEGRATORS, simulated_tendons
from kinegrad.dynamics.model.unsupported_values import TENDON_FORCES
from kinegrad.dynamics.smooth.actuation.actuator_types import BIASES, DYNAMICS, GAINS
from kinegrad.dynamics.smooth.actuation.transmissions import TRANSMISSIONS

# Flags that affect only sensors or MuJoCo's own algorithms, or that `_contacts` checks.
_HARMLESS_DISABLE = ("SENSOR", "MIDPHASE", "AUTORESET", "NATIVECCD")
_HARMLESS_ENABLE = ("OVERRIDE", "ENERGY", "FWDINV", "INVDISCRETE", "SPECULATIVE", "PRIMALNOSLIP")
# The supported values of each option. All solvers and layouts of Jacobians converge to one answer.
_CHOICES = {
    "integrator": (mujoco.mjtIntegrator, [name.upper() for name in INTEGRATORS]),
    "cone": (mujoco.mjtCone, ["PYRAMIDAL", "ELLIPTIC"]),
    "solver": (mujoco.mjtSolver, ["PGS", "CG", "NEWTON"]),
    "jacobian": (mujoco.mjtJacobian, ["DENSE", "SPARSE", "AUTO"]),
    "fricmix": (mujoco.mjtFricMix, ["MAX", "GEOMETRIC", "MIN"]),
    "solmix": (mujoco.mjtSolMix, ["AVERAGE", "SERIES"]),
}
# The options that are simulated, are checked below, or cannot change the motion. Any other comes
# from a later MuJoCo, and must have its default.
_KNOWN_OPTIONS = {
    *(*_CHOICES, *OPTIONS, "timestep", "disableflags", "enableflags", "disableactuator"),
    *("iterations", "tolerance", "ls_iterations", "ls_tolerance", "ccd_iterations"),
    *("ccd_tolerance", "noslip_iterations", "noslip_tolerance", "sdf_initpoints", "sdf_iterations"),
    *("sleep_tolerance", "magnetic", "o_friction", "o_margin", "o_solimp", "o_solref"),
}
# An actuator's type is supported if it has an entry in its table.
_ACTUATOR_TYPES: dict[str, tuple[Any, Container[int]]] = {
    "trntype": (mujoco.mjtTrn, TRANSMISSIONS),
    "dyntype": (mujoco.mjtDyn, DYNAMICS),
    "gaintype": (mujoco.mjtGain, GAINS),
    "biastype": (mujoco.mjtBias, BIASES),
}


def enum_name(enum: Any, value: int) -> str:
    """A member's name without its prefix, such as "EULER" for `mjINT_EULER`."""
    names = {int(x): name.partition("_")[2] for name, x in enum.__members__.items() if "_" in name}
    return str(names.get(int(value), f"number {value}"))


def integrator_name(m: Any) -> str:
    return enum_name(mujoco.mjtIntegrator, m.opt.integrator).lower()


def has_primal_noslip(m: Any) -> bool:
    flag = int(mujoco.mjtEnableBit.mjENBL_PRIMALNOSLIP)
    return bool(m.opt.noslip_iterations and m.opt.enableflags & flag)


def describe_element(m: Any, kind: str, index: Any) -> str:
    """How an error names an element: by its name, or else by its number."""
    name = mujoco.mj_id2name(m, getattr(mujoco.mjtObj, f"mjOBJ_{kind.upper()}"), int(index))
    if not name and kind == "geom":
        return f"geom {index} of {describe_element(m, 'body', m.geom_bodyid[index])}"
    return f"{kind} '{name}'" if name else f"{kind} {index}"


def unsupported_features(m: Any, collisions: str) -> list[str]:
    """One message for each unsupported feature of an MjModel, with the way round it."""
    finders = (_options(m), _contacts(m, collisions), _elements(m), _tendons(m), _actuators(m))
    return [problem for finder in finders for problem in finder]


def _options(m: Any) -> Iterator[str]:
    for name, (enum, choices) in _CHOICES.items():
        if (word := enum_name(enum, getattr(m.opt, name))) not in choices:
            others = ", ".join(choices).lower()
            yield f'{name}="{word.lower()}" is not supported. Choose from: {others}.'
    for name in sorted({name for name in dir(m.opt) if name[0] != "_"} - _KNOWN_OPTIONS):
        if not np.array_equal(getattr(m.opt, name), getattr(mujoco.MjOption(), name)):
            yield f"The option {name} is not supported. Leave it at its default."
    flags = [
        (m.opt.disableflags, mujoco.mjtDisableBit, (*Disable.__members__, *_HARMLESS_DISABLE)),
        (m.opt.enableflags, mujoco.mjtEnableBit, _HARMLESS_ENABLE),
    ]
    for bits, enum, known in flags:
        for word in (enum_name(enum, 1 << k) for k in range(31) if bits >> k & 1):
            if word not in known:
                yield f"The flag {word.lower()} is not supported. Leave it at its default."
    friction_enabled = not m.opt.disableflags & (Disable.CONSTRAINT | Disable.FRICTIONLOSS)
    has_friction_loss = m.dof_frictionloss.any() or m.tendon_frictionloss.any()
    if has_primal_noslip(m) and friction_enabled and has_friction_loss:
        yield "The flag primalnoslip is not supported. Turn it off, for the usual noslip pass."


def _contacts(m: Any, collisions: str) -> Iterator[str]:
    pairs = pair_table(m, collisions)[:, :2]
    for geom in np.unique(pairs):
        kind, name = m.geom_type[geom], describe_element(m, "geom", geom)
        if kind not in list(GeomType):
            yield (
                f"Contact with the {enum_name(mujoco.mjtGeom, kind).lower()} {name} is not "
                'supported. Use convex shapes or a height field, or load with collisions="none".'
            )
        elif kind == GeomType.MESH and m.mesh_graphadr[m.geom_dataid[geom]] < 0:
            yield f"The mesh {name} has no hull. Set its contype before the model is compiled."
    if not len(pairs):
        return
    flags = mujoco.mjtEnableBit
    explicit = np.sort(np.stack([m.pair_geom1, m.pair_geom2], 1))
    uses = {
        "the flag override": m.opt.enableflags & int(flags.mjENBL_OVERRIDE),
        "the flag speculative": m.opt.enableflags & int(flags.mjENBL_SPECULATIVE),
        "the flag primalnoslip": has_primal_noslip(m),
        "adhesion on an explicit pair": m.pair_adhesion.any(),
        "two explicit pairs of the same geoms": len(np.unique(explicit, axis=0)) < m.npair,
    }
    for name in ("adhesion", "surfacevel"):
        geoms = (g for g in np.unique(pairs) if np.any(getattr(m, f"geom_{name}")[g]))
        uses |= {f"{name} on {describe_element(m, 'geom', geom)}": True for geom in geoms}
    for feature in (feature for feature, used in uses.items() if used):
        yield f'Contact with {feature} is not supported. Remove it, or load with collisions="none".'


def _active_equalities(m: Any) -> Any:
    return m.eq_active0 & (not m.opt.disableflags & (Disable.CONSTRAINT | Disable.EQUALITY))


def _elements(m: Any) -> Iterator[str]:
    refusals = [
        (
            "equality",
            _active_equalities(m) & ~np.isin(m.eq_type, list(EqType)),
            "is not supported. Remove it.",
        ),
        (
            "tendon",
            m.tendon_springyield > 0,
            "has a springyield, which is not supported. Remove it.",
        ),
        ("joint", ~np.isin(m.jnt_type, list(JointType)), "is of a type that is not supported."),
        ("flex", np.ones(m.nflex), "is not supported. Use rigid bodies."),
        ("body", m.body_plugin >= 0, "has a plugin, which is not supported. Remove the plugin."),
        ("joint", m.jnt_springyield > 0, "has a springyield, which is not supported. Remove it."),
    ]
    for kind, flags, problem in refusals:
        yield from (f"The {describe_element(m, kind, k)} {problem}" for k in np.flatnonzero(flags))


def _tendons(m: Any) -> Iterator[str]:
    """An unsupported tendon is harmless if it exerts no force, as a decoration does not."""
    fields = ("tendon_limited", *TENDON_FORCES)
    coupled = _active_equalities(m) & (m.eq_type == EqType.TENDON)
    actuated = m.actuator_trnid[m.actuator_trntype == TrnType.TENDON, 0]
    used = {*m.eq_obj1id[coupled], *m.eq_obj2id[coupled], *actuated}
    for k in np.flatnonzero(~simulated_tendons(m)):
        if k in used or any(np.any(getattr(m, name)[k]) for name in fields):
            yield (
                f"The {describe_element(m, 'tendon', k)} has a spool (turns), a chain of geoms or "
                "a capstan, which is not supported. Lead it through sites and single geoms."
            )


def _actuators(m: Any) -> Iterator[str]:
    for k in range(m.nactuator):
        uses = [
            f'{name}="{enum_name(enum, kind).lower()}"'
            for name, (enum, table) in _ACTUATOR_TYPES.items()
            if (kind := int(getattr(m, f"actuator_{name}")[k])) not in table
        ]
        if m.actuator_plugin[k] >= 0:
            uses.append("a plugin")
        sizes = (m.actuator_ctrlnum[k], m.actuator_outnum[k], max(m.actuator_actnum[k], 1))
        if sizes != (1, 1, 1):
            uses.append("several inputs, outputs or activations")
        if uses:
            yield (
                f"The {describe_element(m, 'actuator', k)} has {uses[0]}, which is not supported. "
                "Use a motor, position, velocity, muscle, adhesion or affine general actuator."
            )
