"""The pose that a robot walks in."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.dynamics.legged import biped_stance
from kinegrad.dynamics.legged.crouching import crouched
from kinegrad.dynamics.legged.legs import Legs, find_legs
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries.floating_base import floating_joints
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.jax_shims import is_tracer

Pose = State | ArrayLike | Sequence[float] | str | None
_MAX_EXTENSION = 0.9  # of a quadruped. A straighter leg has no reach to spare for a stride.


def standing_legs(sys: System, pose: Pose = None, feet: Sequence[str] | None = None) -> Legs:
    """The legs in the pose that the robot walks in. The result is cached."""
    check_system(sys)
    qpos = None if pose is None else qpos_of(sys, pose).tobytes()
    return _standing_legs(sys, qpos, None if feet is None else tuple(feet))


@functools.lru_cache(8)
def _standing_legs(sys: System, qpos: bytes | None, feet: tuple[str, ...] | None) -> Legs:
    if any(map(is_tracer, jax.tree.leaves(sys))):
        raise ArgumentError(
            "walking measures the model, so sys cannot be traced. Give it the nominal system: the "
            "result then suits any system with the same structure."
        )
    if not sys.nu:
        raise ArgumentError("This model has no actuators to walk with. Add some to its file.")
    legs = find_legs(sys, None if qpos is None else np.frombuffer(qpos), feet)
    if len(legs.feet) == 2:
        return biped_stance.stance(sys, legs)
    if legs.extension <= _MAX_EXTENSION:
        return legs
    return crouched(sys, legs, legs.length * (1 - 0.95 * _MAX_EXTENSION / legs.extension))


def qpos_of(sys: System, pose: Pose) -> np.ndarray:
    """(nq,) in float64, from a state, a keyframe's name, a `qpos`, or the joints' part of one."""
    if isinstance(pose, str):
        return np.array(sys.key_qpos[sys.structure.index("keyframe", pose)], float)
    qpos = checks.as_array("pose", pose.qpos if isinstance(pose, State) else pose)
    if is_tracer(qpos):
        raise ArgumentError("pose decides which limbs are legs, so it cannot be traced.")
    checks.check_finite("pose", qpos)
    if qpos.shape == (sys.nq,):
        return np.asarray(qpos, float)
    s, whole = sys.structure, np.array(sys.qpos0, float)
    of_joints = ~np.repeat(floating_joints(s), np.diff([*s.jnt_qposadr, s.nq]))
    if qpos.shape != (count := int(of_joints.sum()),):
        raise ArgumentError(
            f"pose has shape {qpos.shape}, but needs ({s.nq},) for a whole qpos, or ({count},) "
            "for the joints without the floating base."
        )
    whole[of_joints] = qpos
    return whole
