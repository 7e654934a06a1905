"""`walking`: check the arguments, find the legs, and add up the terms for their number."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.control.costs import references
from kinegrad.control.costs.arguments import finite, name_list, non_negative_scalar
from kinegrad.control.costs.references import ReferenceTrajectory, Target
from kinegrad.control.costs.terms import Cost, Sum, Term
from kinegrad.control.costs.walking import biped, quadruped
from kinegrad.control.costs.walking.command import Command
from kinegrad.dynamics.legged.gaits import Gait, natural_gait
from kinegrad.dynamics.legged.stances import Pose, standing_legs
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.jax_shims import is_tracer


def walking(
    sys: System,
    velocity: Target = (0.5, 0.0),
    turn: Target = 0.0,
    *,
    feet: Sequence[str] | None = None,
    pose: Pose = None,
    gait: str | Sequence[float] | ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    duty: ArrayLike | None = None,
    lift: ArrayLike | None = None,
    **weights: ArrayLike,
) -> Cost:
    """The whole cost of walking on two or four legs, with motors or servos. See docs/walking.md.

    The feet, the gait, the stance and the weights follow from the model. New numbers cause no
    recompile, and the model is analysed once, so this may be called in every cycle.

    velocity [m/s]: forward and to the left, as the robot faces. A scalar is forward.
    turn [rad/s]: to the left. Either command may be a `reference`.
    feet: the name of a site, body or geom on each foot. By default, the limbs that reach lowest.
    pose: one in which the robot stands, at any height: a state, a `qpos`, the joints' part of
        one, or a keyframe's name. By default, the keyframe that is most like standing.
    gait: "trot" (the default), "walk", "pace" or "bound" on four legs, and "walk" on two. Or when
        each foot lifts off, as a share of the cycle: in the order of `feet`, or else from left to
        right with the front feet first.
    frequency [Hz], duty, lift [m]: as in `costs.gait`.
    weights: a factor on the weight of any term, as in `height_weight=2`.
    """
    legs = standing_legs(sys, pose, None if feet is None else name_list("feet", feet))
    kind: Any = biped if len(legs.feet) == 2 else quadruped
    command = Command(_velocity(velocity), references.as_target("turn", turn, ()))
    clock = natural_gait(legs, gait if isinstance(gait, str) else None)
    if gait is not None and not isinstance(gait, str):
        clock = clock._replace(phases=finite("gait", gait))
        checks.check_shape("gait", clock.phases, (len(legs.feet),), "a phase for each foot")
    terms = kind.terms(legs, command, _with_timing(clock, frequency, duty, lift))
    return Sum(_reweighted(terms, weights))


def _velocity(value: Target) -> Any:
    target = references.as_target("velocity", value, (2,), ())
    if isinstance(target, ReferenceTrajectory) or target.ndim:
        return target
    return checks.as_floats("velocity", [target, 0.0])


def _with_timing(gait: Gait, frequency: Any, duty: Any, lift: Any) -> Gait:
    given = {"frequency": frequency, "duty": duty, "lift": lift}
    given = {k: non_negative_scalar(k, x, "a gait") for k, x in given.items() if x is not None}
    gait = gait._replace(**given)
    if not is_tracer(gait.frequency) and gait.frequency == 0:
        raise ArgumentError("frequency must be above 0. To stand still, give velocity=0.")
    if not is_tracer(gait.duty) and not 0 < gait.duty < 1:
        raise ArgumentError(f"duty must be between 0 and 1, not {duty}.")
    return gait


def _reweighted(terms: list[Term], weights: dict[str, Any]) -> tuple[Term, ...]:
    by_name = {f"{term.name}_weight": term for term in terms}
    for name, value in weights.items():
        if name not in by_name:
            raise checks.unknown_name("weight", name, by_name)
        factor, term = non_negative_scalar(name, value, "a factor"), by_name[name]
        by_name[name] = dataclasses.replace(term, weight=factor * term.weight)
    return tuple(by_name.values())
