"""Terms on a frame: the site with a given name, else the body, else the geom."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.control.costs import references
from kinegrad.control.costs.arguments import Weight
from kinegrad.control.costs.references import Target, target_at
from kinegrad.control.costs.terms import Cost, least_squares
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries.frames import of_frame
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics import rotations
from kinegrad.numerics.jax_shims import is_tracer

_FrameQuery = Callable[[str], Array]  # returns the frame's quantity of this name; see `of_frame`


@jax.tree_util.register_static
@dataclass(frozen=True)
class _FrameError:
    frame: str
    error: Callable[[_FrameQuery, Array, Any], Array]  # error(query, time, params)

    def __call__(self, sys: System, state: State, ctrl: Array, params: Any) -> Array:
        return self.error(
            lambda quantity: of_frame(sys, state, self.frame, quantity), state.time, params
        )


def _frame_term(name: str, frame: str, weight: Weight, error: Any, params: Any) -> Cost:
    checks.check_type("frame", frame, str, "the name of a site, body or geom")
    labels = ("axis", "toward") if error is _tilt_error else ("target",)
    return least_squares(name, weight, _FrameError(frame, error), params, *labels)


def _direction(name: str, value: Any, size: int) -> Any:
    """A target that will be normalised, so that none of its samples may be zero."""
    value = references.as_target(name, value, (size,))
    array = getattr(value, "values", value)
    if not is_tracer(array) and not np.any(array, -1).all():
        raise ArgumentError(f"{name} is zero, so it has no direction. Give it a length of 1.")
    return value


def _position_error(query: _FrameQuery, time: Array, target: Any) -> Array:
    return query("position") - target_at(target, time)


def reach(frame: str, target: Target, weight: Weight = 1.0) -> Cost:
    """The frame's position [m] less `target` (3,), in the world.

    weight: a scalar, or (3,) for x, y and z.
    """
    return _frame_term(
        "reach", frame, weight, _position_error, references.as_target("target", target, (3,))
    )


def _height_error(query: _FrameQuery, time: Array, target: Any) -> Array:
    return query("position")[2] - target_at(target, time)


def height(frame: str, target: Target, weight: Weight = 1.0) -> Cost:
    """The frame's z [m] in the world, less the scalar `target`."""
    return _frame_term(
        "height", frame, weight, _height_error, references.as_target("target", target, ())
    )


def _slerp(before: Array, after: Array, fraction: Array) -> Array:
    """Spherical linear interpolation of quaternions, along the shortest arc."""
    before, after = rotations.normalised(before), rotations.normalised(after)
    return rotations.multiply(before, rotations.exp(fraction * rotations.difference(after, before)))


def _orientation_error(query: _FrameQuery, time: Array, target: Any) -> Array:
    desired = rotations.normalised(target_at(target, time, _slerp))
    return rotations.difference(query("orientation"), desired)


def orientation(frame: str, target: Target, weight: Weight = 1.0) -> Cost:
    """The rotation vector [rad] from the quaternion `target` (w, x, y, z) to the frame.

    weight: a scalar, or (3,) for the axes of the target.
    """
    return _frame_term(
        "orientation", frame, weight, _orientation_error, _direction("target", target, 4)
    )


def _tilt_error(query: _FrameQuery, time: Array, directions: Any) -> Array:
    axis, toward = (rotations.normalised(target_at(each, time)) for each in directions)
    return rotations.to_matrix(query("orientation")) @ axis - toward


def upright(
    frame: str, weight: Weight = 1.0, *, axis: Target = (0, 0, 1), toward: Target = (0, 0, 1)
) -> Cost:
    """The frame's unit vector `axis`, in the world, less the unit vector `toward`.

    For a small tilt its length is the angle [rad]. It ignores turning about `axis`. For a heading,
    point the frame's x axis `toward` it.
    """
    directions = _direction("axis", axis, 3), _direction("toward", toward, 3)
    return _frame_term("upright", frame, weight, _tilt_error, directions)


@dataclass(frozen=True)
class _VelocityError:
    quantity: str
    local: bool

    def __call__(self, query: _FrameQuery, time: Array, target: Any) -> Array:
        actual = query(self.quantity)
        if self.local:
            actual = actual @ rotations.to_matrix(query("orientation"))
        return actual - target_at(target, time)


def velocity(
    frame: str, target: Target = (0, 0, 0), weight: Weight = 1.0, *, local: bool = False
) -> Cost:
    """The frame's velocity [m/s] less `target` (3,), in world axes or, if `local`, in its own.

    weight: a scalar, or (3,) for x, y and z.
    """
    error = _VelocityError("velocity", bool(local))
    return _frame_term(
        "velocity", frame, weight, error, references.as_target("target", target, (3,))
    )


def angular_velocity(
    frame: str, target: Target = (0, 0, 0), weight: Weight = 1.0, *, local: bool = False
) -> Cost:
    """The frame's angular velocity [rad/s] less `target` (3,). The rest is as for `velocity`."""
    error, spin = _VelocityError("spin", bool(local)), references.as_target("target", target, (3,))
    return _frame_term("angular_velocity", frame, weight, error, spin)
