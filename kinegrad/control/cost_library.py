"""The cost terms that users build. Each is weight / 2 times a sum of squares, except `scalar`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.compiler.jax_internals import is_tracer
from kinegrad.control.terms import Cost, Squares, accepts, as_cost, as_pytree, fit, name_of
from kinegrad.dynamics import manifold, queries, rotations
from kinegrad.dynamics.arrays import cat
from kinegrad.dynamics.state import State, checked
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError


def _weight(name: str, value: Any) -> Any:
    weight = _finite(name, value)
    if not is_tracer(weight) and np.any(np.asarray(weight) < 0):
        raise ArgumentError(f"{name} must be at least 0, not {value}.")
    return weight


def _finite(name: str, value: Any) -> Any:
    array = checks.as_floats(name, value)
    checks.check_finite(name, array)
    return array


def _squares(name: str, weight: Any, fn: Any, params: Any) -> Squares:
    return Squares(name, _weight("weight", weight), as_pytree(fn), params)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _StateSquares(Squares):
    factors: tuple[Array, Array, Array]

    def weighted(self, sys: System, state: State, ctrl: Array) -> tuple[Array, Array]:
        error, weight = super().weighted(sys, state, ctrl)
        shapes = {"position": (sys.nv,), "velocity": (sys.nv,), "activation": (sys.na,)}
        factors = (fit(k, x, shapes[k]) for k, x in zip(shapes, self.factors, strict=True))
        return error, weight * cat(*factors)


def _state_error(sys: System, state: State, ctrl: Array, goal: State) -> Array:
    return manifold.difference(sys.structure, state, checked(sys.structure, goal, "goal"))


def state(
    goal: State,
    weight: ArrayLike = 1.0,
    *,
    position: ArrayLike = 1.0,
    velocity: ArrayLike = 1.0,
    activation: ArrayLike = 1.0,
) -> Cost:
    """The distance from `goal`, in the tangent coordinates of `kinegrad.linearize`.

    weight: a scalar or (2 nv + na,). It is multiplied by `position` and `velocity`, each a scalar
    or (nv,), and by `activation`, a scalar or (na,). Hinge angles are not wrapped.
    """
    checks.check_type("goal", goal, State, "sys.state(...)")
    given = {"position": position, "velocity": velocity, "activation": activation}
    first, second, third = (_weight(name, value) for name, value in given.items())
    term = _squares("state", weight, _state_error, goal)
    return _StateSquares(term.name, term.weight, term.fn, goal, (first, second, third))


def _control_error(sys: System, state: State, ctrl: Array, reference: Array) -> Array:
    return ctrl - fit("the reference of effort", reference, (sys.nu,))


def effort(weight: ArrayLike = 1.0, *, reference: ArrayLike = 0.0) -> Cost:
    """The control less `reference`. Both arguments are scalars or (nu,).

    A position servo's control is a setpoint, so give servos a `reference`, such as the home pose.
    """
    return _squares("effort", weight, _control_error, _finite("reference", reference))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _FrameError:
    """The position or orientation of a site, or else of a body, less a target."""

    frame: str
    of_orientation: bool

    def __call__(self, sys: System, state: State, ctrl: Array, target: Array) -> Array:
        sites, bodies = sys.names("site"), sys.names("body")
        if not self.frame or self.frame not in sites + bodies:
            raise checks.unknown_name("site or body", self.frame, sites + bodies[1:])
        is_site = self.frame in sites
        if not self.of_orientation:
            position = queries.site_position if is_site else queries.body_position
            return position(sys, state, self.frame) - target
        quaternion = queries.site_orientation if is_site else queries.body_orientation
        return rotations.difference(
            quaternion(sys, state, self.frame), rotations.normalised(target)
        )


def reach(frame: str, target: ArrayLike, weight: ArrayLike = 1.0) -> Cost:
    """The position [m] of the named site, or else body, less `target` (3,), in the world.

    weight: a scalar, or (3,) for x, y and z.
    """
    point = _finite("target", target)
    checks.check_shape("target", point, (3,), "reach")
    return _squares("reach", weight, _FrameError(frame, of_orientation=False), point)


def orientation(frame: str, target: ArrayLike, weight: ArrayLike = 1.0) -> Cost:
    """The rotation vector [rad] from the quaternion `target` (4,) to the named site, or else body.

    weight: a scalar, or (3,) for the axes of the target.
    """
    quat = _finite("target", target)
    checks.check_shape("target", quat, (4,), "a quaternion (w, x, y, z)")
    return _squares("orientation", weight, _FrameError(frame, of_orientation=True), quat)


def residual(fn: Callable[..., Any], params: Any = None, *, weight: ArrayLike = 1.0) -> Cost:
    """Your own residuals `fn(sys, state, ctrl, params)`, minimised by Gauss-Newton.

    params: any pytree of arrays. It is traced, so new values cause no recompile; a new `fn` does.
    weight: a scalar, or an array shaped like the residuals.
    """
    if callable(fn) and not accepts(fn, 4):
        raise ArgumentError(f"{name_of(fn)} must take (sys, state, ctrl, params).")
    params = jax.tree.map(lambda x: checks.as_array("params", x), params)
    return _squares(name_of(fn), weight, fn, params)


def scalar(fn: Callable[..., Any], *, weight: ArrayLike = 1.0) -> Cost:
    """`weight` times your own scalar `fn(sys, state, ctrl)`, expanded with its exact Hessian.

    A plain function is wrapped in this wherever a cost is expected.
    """
    return as_cost("fn", fn) * weight
