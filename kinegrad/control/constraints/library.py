"""The constraints that `kinegrad.constraints` exports."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.checks import accepts, name_of
from kinegrad.control.constraints.obstacles import SpherePenetration, frame_position
from kinegrad.control.constraints.terms import Constraint
from kinegrad.control.costs.arguments import (
    Joints,
    as_params,
    broadcast,
    dofs_of,
    joint_names,
    name_list,
)
from kinegrad.control.costs.geom_pairs import Pairs, PairSelection, separation_arguments
from kinegrad.control.costs.terms import as_pytree, user_function
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.state import State, checked
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.queries import distances
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.arrays import cat, rows
from kinegrad.numerics.jax_shims import is_tracer

Names = str | Sequence[str] | None
_SEPARATION_CUTOFF = 0.05  # m. A pair this far outside its margin is inactive, so is not measured.
# With a larger scale the first penalty is so weak that geoms touch, and the plan stalls in contact.
_SEPARATION_SCALE = 0.01  # m


def inequality(fn: Callable[..., Any], params: Any = None, *, final: bool = False) -> Constraint:
    """Every entry of `fn(sys, state, ctrl, params)` is at most zero, at each knot.

    params: any pytree of arrays. It is traced, so new values cause no recompile.
        Without it, `fn` may take just (sys, state, ctrl), or (sys, state).
    final: whether it applies only to the last state. Then `fn` must ignore `ctrl`, and may take
        (sys, state, params).

    A constraint that ignores `ctrl` skips the initial state, and holds at the last state too.
    """
    return _user_constraint(fn, params, False, final)


def equality(fn: Callable[..., Any], params: Any = None, *, final: bool = False) -> Constraint:
    """Every entry of `fn(sys, state, ctrl, params)` is zero. See `inequality`."""
    return _user_constraint(fn, params, True, final)


def _user_constraint(fn: Any, params: Any, is_equality: bool, final: Any) -> Constraint:
    if not callable(fn):
        raise ArgumentError(f"A constraint must be a function, not {fn!r:.60}.")
    if not isinstance(final, bool | np.bool_):
        raise ArgumentError(f"final must be True or False, not {final!r:.60}.")
    signatures: list[tuple[str, ...]]  # the arguments after sys and state, in order of preference
    if params is None:
        signatures = [("ctrl",), (), ("ctrl", "params")]
    else:
        signatures = [("ctrl", "params"), ("params",)] if final else [("ctrl", "params")]
    accepted = [names for names in signatures if accepts(fn, 2 + len(names))]
    if not accepted:
        raise ArgumentError(f"{name_of(fn)} must take (sys, state, ctrl, params).")
    kind = name_of(fn), is_equality, bool(final), accepted[0]
    return Constraint(*kind, user_function(fn), as_params(params), labels=("params",))


def _library_constraint(
    name: str, fn: Any, params: Any, *labels: str, equal: bool = False, final: bool = False
) -> Constraint:
    """The constraint `fn(sys, state, params)`."""
    return Constraint(name, equal, final, ("params",), as_pytree(fn), params, labels=labels)


def _bound(name: str, value: Any, minimum: float = -np.inf) -> Any:
    """A validated array of bounds. Infinities are allowed, and mean no bound."""
    array = checks.as_floats(name, value)
    if not is_tracer(array) and not np.all(np.asarray(array) >= minimum):
        requirement = "hold no NaN" if minimum < 0 else "be at least 0"
        raise ArgumentError(f"{name} must {requirement}, not {value}.")
    return array


def _box_violation(x: Array, low: Array, high: Array) -> Array:
    """The rows low - x and x - high, which are at most zero inside the box.

    The row of an infinite bound is the constant -1, so that it is finite and never active.
    """
    values, unbounded = cat(low - x, x - high), cat(low == -jnp.inf, high == jnp.inf)
    return jnp.where(unbounded, -1.0, values)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _JointBounds:
    joints: tuple[str | int, ...] | None

    def __call__(self, sys: System, state: State, params: Any) -> Array:
        s, (*bounds, margin) = sys.structure, params
        joints = s.topology.scalar
        if self.joints is not None:
            joints = np.array([s.index("joint", name) for name in self.joints])
        if not len(joints) or not np.isin(joints, s.topology.scalar).all():
            raise ArgumentError(
                "joint_bounds is for hinges and slides. For others, use constraints.inequality."
            )
        limited = s.jnt_limited[joints].astype(bool)
        if bounds[0] is None and bounds[1] is None and not limited.any():
            raise ArgumentError("These joints have no range. Give joint_bounds a low or a high.")
        ranges = jnp.where(
            limited[:, None], rows(sys.jnt_range, joints), np.array([-np.inf, np.inf])
        )
        low, high = (
            default if bound is None else broadcast(f"{name} of joint_bounds", bound, joints.shape)
            for name, bound, default in zip(("low", "high"), bounds, ranges.T, strict=True)
        )
        margin = broadcast("margin of joint_bounds", margin, joints.shape)
        return _box_violation(rows(state.qpos, s.jnt_qposadr[joints]), low + margin, high - margin)


def joint_bounds(
    low: ArrayLike | None = None,
    high: ArrayLike | None = None,
    *,
    joints: Joints = None,
    margin: ArrayLike = 0.0,
) -> Constraint:
    """The positions [m, rad] of the named joints, or of all hinges and slides, stay in bounds.

    low, high: scalars, or one for each joint; infinite for no bound. By default, the model's range.
    margin: how far [m, rad] to keep inside them; a scalar, or one for each joint.
    """
    bounds = [None if x is None else _bound(k, x) for k, x in (("low", low), ("high", high))]
    if all(x is not None and not is_tracer(x) for x in bounds):
        lowest, highest = np.asarray(bounds[0]), np.asarray(bounds[1])
        comparable = lowest.shape == highest.shape or not (lowest.ndim and highest.ndim)
        if comparable and np.any(lowest > highest):
            raise ArgumentError("joint_bounds has a low above its high. Give the lower end first.")
    params = (*bounds, _bound("margin", margin, 0))
    fn = _JointBounds(joint_names(joints))
    return _library_constraint("joint_bounds", fn, params, "low", "high", "margin")


@jax.tree_util.register_static
@dataclass(frozen=True)
class SpeedBounds:
    joints: tuple[str | int, ...] | None

    def __call__(self, sys: System, state: State, limit: Array) -> Array:
        dofs, limit = self._selected(sys.structure, limit)
        return _box_violation(rows(state.qvel, dofs), -limit, limit)

    def of_each_dof(self, s: Structure, limit: Array) -> Array:
        """(nv,), with infinity for the dofs of other joints."""
        dofs, limit = self._selected(s, limit)
        return jnp.where(np.arange(s.nv)[:, None] == dofs, limit, jnp.inf).min(1)

    def _selected(self, s: Structure, limit: Array) -> tuple[np.ndarray, Array]:
        dofs = np.arange(s.nv)
        if self.joints is not None:
            dofs = np.array(dofs_of(s, [s.index("joint", name) for name in self.joints]))
        return dofs, broadcast("the limit of speed_bounds", limit, dofs.shape)


def speed_bounds(limit: ArrayLike, *, joints: Joints = None) -> Constraint:
    """Each entry of `qvel` [m/s, rad/s], of the named joints or of all, stays within ±`limit`.

    limit: a scalar, or one for each of those entries; infinite for no bound.
    Like `max_speed`, it also holds between the knots and on the plant, on each joint that has an
    actuator with no activation.
    """
    fn = SpeedBounds(joint_names(joints))
    return _library_constraint("speed_bounds", fn, _bound("limit", limit, 0), "limit")


def clearance(center: ArrayLike, radius: ArrayLike, *, of: Names = None) -> Constraint:
    """The robot stays outside spheres at `center` (3,) or (k, 3), of `radius` () or (k,) [m].

    The centres are in the world. An ellipsoid or a mesh counts as its bounding box.
    of: the names of sites, which count as points, or of bodies, which count with their geoms.
        By default, every body that moves.
    """
    centers, radii = checks.as_floats("center", center), _bound("radius", radius, 0)
    checks.check_shape("center", centers, (*centers.shape[:-1][:1], 3), "clearance")
    checks.check_finite("center", centers)
    checks.check_finite("radius", radii)
    if radii.ndim:
        checks.check_shape("radius", radii, centers.shape[:-1], "this center")
    fn = SpherePenetration(None if of is None else name_list("of", of))
    return _library_constraint("clearance", fn, (centers, radii), "center", "radius")


@jax.tree_util.register_static
@dataclass(frozen=True)
class _SeparationViolation:
    """How far [m] each pair is within the margin."""

    selection: PairSelection

    def __call__(self, sys: System, state: State, margin: Array) -> Array:
        pairs = self.selection.geoms(sys.structure)
        return margin - distances.pair_distances(sys, state, pairs, margin + _SEPARATION_CUTOFF)


def separation(
    margin: ArrayLike = 0.0, *, pairs: Pairs | None = None, ignore: Pairs = ()
) -> Constraint:
    """Each pair of geoms stays at least `margin` [m] apart. See `costs.separation`."""
    margin, selection = separation_arguments(margin, pairs, ignore)
    constraint = _library_constraint(
        "separation", _SeparationViolation(selection), margin, "margin"
    )
    return replace(constraint, violation_scale=_SEPARATION_SCALE)


def _tolerance_violation(error: Array, tolerance: Array | None) -> Array:
    """The error itself, for an equality, or else its violation of the band ±`tolerance`."""
    if tolerance is None:
        return error
    tolerance = broadcast("tolerance", tolerance, error.shape)
    return _box_violation(error, -tolerance, tolerance)


def _terminal_constraint(name: str, fn: Any, target: Any, tolerance: Any) -> Constraint:
    band = None if tolerance is None else _bound("tolerance", tolerance, 0)
    return _library_constraint(
        name, fn, (target, band), "target", "tolerance", equal=band is None, final=True
    )


def _goal_error(sys: System, state: State, params: Any) -> Array:
    error = manifold.difference(sys.structure, state, checked(sys.structure, params[0], "goal"))
    return _tolerance_violation(error[: 2 * sys.nv], params[1])


def goal(state: State, *, tolerance: ArrayLike | None = None) -> Constraint:
    """The plan ends at the position and velocity of `state`. Hinge angles are not wrapped.

    tolerance: a scalar or (2 nv,), of position [m, rad] and then velocity [m/s, rad/s], as in
        `kinegrad.linearize`; infinite for what is free. It makes this an inequality.
    """
    checks.check_type("goal", state, State, "sys.state(...)")
    checks.check_finite("goal.qpos", state.qpos)
    checks.check_finite("goal.qvel", state.qvel)
    return _terminal_constraint("goal", _goal_error, state, tolerance)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _ReachError:
    frame: str

    def __call__(self, sys: System, state: State, params: Any) -> Array:
        return _tolerance_violation(frame_position(sys, state, self.frame) - params[0], params[1])


def reach(frame: str, target: ArrayLike, *, tolerance: ArrayLike | None = None) -> Constraint:
    """The plan ends with the named site, or else body, at `target` (3,) [m] in the world.

    tolerance [m]: a scalar, or (3,) for x, y and z. It makes this an inequality.
    """
    point = checks.as_floats("target", target)
    checks.check_shape("target", point, (3,), "reach")
    checks.check_finite("target", point)
    return _terminal_constraint("reach", _ReachError(frame), point, tolerance)
