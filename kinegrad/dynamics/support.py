"""Find what a model uses that would change its motion, and that kinegrad lacks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from kinegrad.dynamics.pairs import enabled_pairs
from kinegrad.dynamics.structure import INTEGRATORS, Activation, Disable, Transmission

# Flags that change nothing here: they concern sensors, contacts, or how MuJoCo does its work.
_HARMLESS_DISABLE = ("SENSOR", "MIDPHASE", "AUTORESET", "NATIVECCD", "ISLAND", "MULTICCD")
_HARMLESS_ENABLE = ("OVERRIDE", "ENERGY", "FWDINV", "INVDISCRETE", "SPECULATIVE", "PRIMALNOSLIP")
_ACTUATOR_TYPES = {
    "trntype": (mujoco.mjtTrn, [kind.name for kind in Transmission]),
    "dyntype": (mujoco.mjtDyn, [kind.name for kind in Activation]),
    "gaintype": (mujoco.mjtGain, ["FIXED", "AFFINE"]),
    "biastype": (mujoco.mjtBias, ["NONE", "AFFINE"]),
}


def enum_word(enum: Any, value: int) -> str:
    """A member's name without its prefix, such as "EULER" for `mjINT_EULER`."""
    return str(enum(int(value)).name).partition("_")[2]


def integrator_name(m: Any) -> str:
    return enum_word(mujoco.mjtIntegrator, m.opt.integrator).lower()


def element(m: Any, kind: str, index: Any) -> str:
    """How an error names an element: by its name, or else by its number."""
    name = mujoco.mj_id2name(m, getattr(mujoco.mjtObj, f"mjOBJ_{kind.upper()}"), int(index))
    if not name and kind == "geom":
        return f"geom {index} of {element(m, 'body', m.geom_bodyid[index])}"
    return f"{kind} '{name}'" if name else f"{kind} {index}"


def unsupported_features(m: Any, collisions: str) -> list[str]:
    """One sentence for each, with the way round it."""
    finders = (_options(m), _contacts(m, collisions), _elements(m), _tendons(m), _actuators(m))
    return [problem for finder in finders for problem in finder]


def _options(m: Any) -> Iterator[str]:
    if (integrator := integrator_name(m)) not in INTEGRATORS:
        yield f'integrator="{integrator}" is not supported. Use Euler, implicitfast or RK4.'
    flags = [
        (m.opt.disableflags, mujoco.mjtDisableBit, (*Disable.__members__, *_HARMLESS_DISABLE)),
        (m.opt.enableflags, mujoco.mjtEnableBit, _HARMLESS_ENABLE),
    ]
    for bits, enum, known in flags:
        for word in (enum_word(enum, 1 << k) for k in range(31) if bits >> k & 1):
            if word not in known:
                yield f"The flag {word.lower()} is not supported. Leave it at its default."
    passive = ~m.opt.disableflags & (Disable.SPRING | Disable.DAMPER)
    if passive and (m.opt.density or m.opt.viscosity):
        yield "Fluid forces are not supported. Set the options density and viscosity to 0."
    friction = not m.opt.disableflags & (Disable.CONSTRAINT | Disable.FRICTIONLOSS)
    if m.opt.noslip_iterations and friction and m.dof_frictionloss.any():
        yield "The noslip solver is not supported. Set the option noslip_iterations to 0."


def _contacts(m: Any, collisions: str) -> Iterator[str]:
    if len(pairs := enabled_pairs(m, collisions)):
        first, second = (element(m, "geom", geom) for geom in pairs[0])
        yield (
            f"Contact is not supported, and {first} can collide with {second}. "
            'Load with collisions="none".'
        )


def _elements(m: Any) -> Iterator[str]:
    equalities = not m.opt.disableflags & (Disable.CONSTRAINT | Disable.EQUALITY)
    found = [
        ("equality", m.eq_active0 & equalities, "is not supported. Remove it or make it inactive."),
        ("flex", np.ones(m.nflex), "is not supported. Use rigid bodies."),
        ("body", m.body_plugin >= 0, "has a plugin, which is not supported. Remove the plugin."),
        ("joint", m.jnt_springyield > 0, "has a springyield, which is not supported. Remove it."),
    ]
    for kind, flags, problem in found:
        yield from (f"The {element(m, kind, k)} {problem}" for k in np.flatnonzero(flags))


def _tendons(m: Any) -> Iterator[str]:
    """A tendon that exerts no force is only a sensor or a decoration."""
    fields = ["limited", "stiffness", "stiffnesspoly", "damping", "dampingpoly", "armature"]
    for k in range(m.ntendon):
        if any(np.any(getattr(m, f"tendon_{name}")[k]) for name in (*fields, "frictionloss")):
            yield f"The {element(m, 'tendon', k)} is not supported. Move its forces to joints."


def _actuators(m: Any) -> Iterator[str]:
    for k in range(m.nactuator):
        uses = [
            f'{name}="{word.lower()}"'
            for name, (enum, known) in _ACTUATOR_TYPES.items()
            if (word := enum_word(enum, getattr(m, f"actuator_{name}")[k])) not in known
        ]
        uses += ["a plugin"] * int(m.actuator_plugin[k] >= 0)
        uses += ["a delay"] * int(m.actuator_delay[k] > 0)
        sizes = (m.actuator_ctrlnum[k], m.actuator_outnum[k], max(m.actuator_actnum[k], 1))
        uses += ["several inputs, outputs or activations"] * int(sizes != (1, 1, 1))
        if uses:
            yield (
                f"The {element(m, 'actuator', k)} has {uses[0]}, which is not supported. Use a "
                "motor, position, velocity or affine general actuator on a joint or a site."
            )
