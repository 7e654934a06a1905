"""The user's description of what to estimate: `param`, `inertia`, `bias` and `delay`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kinegrad import checks
from kinegrad.errors import ArgumentError

Elements = str | int | Sequence[str | int] | None
ARM_PARAMS = ("inertia", "dof_armature", "dof_damping", "dof_frictionloss")


@dataclass(frozen=True, eq=False)
class Unknown:
    """A group of parameters to estimate, from `param`, `inertia`, `bias` or `delay`."""

    kind: str
    target: str
    elements: tuple[Any, ...] | None = None
    columns: tuple[Any, ...] | None = None
    bounds: Any = None
    prior: Any = None
    shared: bool = False


def _as_tuple(name: str, value: Any) -> tuple[Any, ...] | None:
    if value is None:
        return None
    items = (value,) if isinstance(value, str) or not hasattr(value, "__len__") else tuple(value)
    if not items:
        raise ArgumentError(f"{name} is empty. Name some, or leave it out for all.")
    return items


def param(
    field: str,
    elements: Elements = None,
    *,
    columns: int | Sequence[int] | None = None,
    bounds: tuple[Any, Any] | None = None,
    prior: Any = None,
    shared: bool = False,
) -> Unknown:
    """A field that `sys.replace` takes, such as "dof_damping", starting from the model's value.

    Values, bounds and priors have the field's own units.
    elements: names or numbers of its bodies, joints, geoms and so on. By default, all.
    columns: for a field with several numbers to an element, such as 0 for sliding friction.
    bounds: (low, high), each a number, one for each value, or None. By default, what is physical.
    prior: a standard deviation about the model's value, or a tuple (mean, standard deviation).
        By default a weak one keeps the value near the model's, and `math.inf` removes that.
    shared: whether all the elements have one value.
    """
    selection = _as_tuple("elements", elements), _as_tuple("columns", columns)
    return Unknown("param", field, *selection, bounds, prior, bool(shared))


def inertia(*bodies: Any, prior: float | None = None) -> Unknown:
    """The mass, centre of mass and inertia tensor of each body. By default, of all with a joint.

    They stay those of a body that could exist. The results are `body_mass[link]` [kg],
    `body_ipos[link,0]` [m] in the body's frame, and `body_fullinertia[link,xy]` [kg m²], about the
    centre of mass in the body's axes.
    prior: a relative standard deviation about the model's values, such as 0.2. By default a
        weak one keeps them near the model's, and `math.inf` removes that.
    """
    named = tuple(name for group in bodies for name in _as_tuple("bodies", group) or ())
    if prior is not None and not (isinstance(prior, float) and prior == math.inf):
        prior = checks.positive_float("The prior of an inertia", prior)
    return Unknown("inertia", "inertia", named or None, prior=prior)


def bias(
    signal: str,
    elements: Elements = None,
    *,
    bounds: tuple[Any, Any] | None = None,
    prior: Any = None,
) -> Unknown:
    """A constant by which a logged signal exceeds the truth, in that signal's unit.

    signal: "qpos", "qvel", "ctrl" or "torque", with joints or actuators as `elements`, or the name
        of a sensor. A quaternion has none.
    bounds, prior: as for `param`. A bias starts at zero.
    """
    return Unknown("bias", signal, _as_tuple("elements", elements), None, bounds, prior)


def delay(*, bounds: tuple[Any, Any] = (0.0, 0.2), prior: Any = None) -> Unknown:
    """The time [s] from a logged input to its effect, the same for all inputs.

    bounds, prior [s]: as for `param`. It starts at zero, or at the nearer bound.
    """
    return Unknown("delay", "delay", bounds=bounds, prior=prior)


def as_unknowns(params: Any) -> list[Unknown]:
    items = [params] if isinstance(params, str | Unknown) else params
    if not isinstance(items, Sequence) or not all(isinstance(x, str | Unknown) for x in items):
        raise ArgumentError(
            "params must list names of fields, sysid.param(...), sysid.inertia(...), "
            f"sysid.bias(...) or sysid.delay(), not {params!r:.60}."
        )
    shorthands = {"inertia": inertia(), "delay": delay()}
    return [shorthands.get(x) or param(x) if isinstance(x, str) else x for x in items]
