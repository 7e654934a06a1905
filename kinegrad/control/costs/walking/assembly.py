"""`walking`: check the arguments, find the legs, and add up the terms for their number."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.control.costs import references
from kinegrad.control.costs.arguments import finite, name_list, non_negative_scalar
from kinegrad.control.costs.references import ReferenceTrajectory, Target
from kinegrad.control.costs.terms import Cost, Sum, Term
from kinegrad.control.costs.walking import biped, quadruped
from kinegrad.control.costs.walking.gaits import Command, Gait
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries.floating_base import floating_joints
from kinegrad.dynamics.queries.legs import Legs, find_legs
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.jax_shims import is_tracer

Pose = State | ArrayLike | Sequence[float] | str | None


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
    legs = standing_legs(sys, pose, feet)
    kind = _kind(legs)
    command = Command(_velocity(velocity), references.as_target("turn", turn, ()))
    clock = kind.gait(legs, gait if isinstance(gait, str) else None)
    if gait is not None and not isinstance(gait, str):
        clock = clock._replace(phases=finite("gait", gait))
        checks.check_shape("gait", clock.phases, (len(legs.feet),), "a phase for each foot")
    terms = kind.terms(legs, command, _with_timing(clock, frequency, duty, lift))
    return Sum(_reweighted(terms, weights))


def standing_legs(sys: System, pose: Pose = None, feet: Sequence[str] | None = None) -> Legs:
    """The legs in the pose that the robot walks in. The result is cached."""
    check_system(sys)
    names = None if feet is None else name_list("feet", feet)
    return _standing_legs(sys, _pose_key(sys, pose), names)


@functools.lru_cache(8)
def _standing_legs(sys: System, qpos: bytes | None, feet: tuple[str, ...] | None) -> Legs:
    if any(map(is_tracer, jax.tree.leaves(sys))):
        raise ArgumentError(
            "costs.walking measures the model, so sys cannot be traced. Give it the nominal "
            "system: the cost then suits any system with the same structure."
        )
    if not sys.nu:
        raise ArgumentError("This model has no actuators to walk with. Add some to its file.")
    legs = find_legs(sys, None if qpos is None else np.frombuffer(qpos), feet)
    stance: Legs = _kind(legs).stance(sys, legs)
    return stance


def _kind(legs: Legs) -> Any:
    return biped if len(legs.feet) == 2 else quadruped


def _pose_key(sys: System, pose: Pose) -> bytes | None:
    if pose is None:
        return None
    if isinstance(pose, str):
        return bytes(sys.key_qpos[sys.structure.index("keyframe", pose)].astype(float).tobytes())
    qpos = checks.as_array("pose", pose.qpos if isinstance(pose, State) else pose)
    if is_tracer(qpos):
        raise ArgumentError("pose decides which limbs are legs, so it cannot be traced.")
    checks.check_finite("pose", qpos)
    if qpos.shape == (sys.nq,):
        return np.asarray(qpos, float).tobytes()
    s, whole = sys.structure, np.array(sys.qpos0, float)
    of_joints = ~np.repeat(floating_joints(s), np.diff([*s.jnt_qposadr, s.nq]))
    if qpos.shape != (count := int(of_joints.sum()),):
        raise ArgumentError(
            f"pose has shape {qpos.shape}, but needs ({s.nq},) for a whole qpos, or ({count},) "
            "for the joints without the floating base."
        )
    whole[of_joints] = qpos
    return whole.tobytes()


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
