"""Terms for balancing and walking. The world's z axis points up.

The capture point is that of the linear inverted pendulum (Pratt et al. 2006, "Capture Point: A Step
toward Humanoid Push Recovery").
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.control.costs import references
from kinegrad.control.costs.arguments import (
    Weight,
    finite,
    name_list,
    non_negative,
    non_negative_scalar,
)
from kinegrad.control.costs.references import Target, target_at
from kinegrad.control.costs.terms import Cost, least_squares
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries import frames as frame_queries
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.jax_shims import is_tracer

_MIN_PENDULUM_HEIGHT = 1e-3  # m. The time constant is the square root of this over gravity.


@jax.tree_util.register_static
@dataclass(frozen=True)
class _CenterOfMassError:
    body: str | int
    of_velocity: bool

    def __call__(self, sys: System, state: State, ctrl: Array, target: Any) -> Array:
        query = (
            frame_queries.center_of_mass_velocity
            if self.of_velocity
            else frame_queries.center_of_mass
        )
        return query(sys, state, self.body) - target_at(target, state.time)


def center_of_mass(target: Target, weight: Weight = 1.0, *, body: str | int = 0) -> Cost:
    """The centre of mass [m] less `target` (3,), in the world.

    body: the root of the subtree that counts. By default, the whole model.
    weight: a scalar, or (3,) for x, y and z.
    """
    point = references.as_target("target", target, (3,))
    return least_squares(
        "center_of_mass", weight, _CenterOfMassError(body, of_velocity=False), point, "target"
    )


def center_of_mass_velocity(
    target: Target = (0, 0, 0), weight: Weight = 1.0, *, body: str | int = 0
) -> Cost:
    """The velocity [m/s] of `center_of_mass`, less `target` (3,), in world axes."""
    rate = references.as_target("target", target, (3,))
    return least_squares(
        "center_of_mass_velocity",
        weight,
        _CenterOfMassError(body, of_velocity=True),
        rate,
        "target",
    )


def _positions(sys: System, state: State, frames: tuple[str, ...]) -> Array:
    return jnp.stack([frame_queries.of_frame(sys, state, name, "position") for name in frames])


@jax.tree_util.register_static
@dataclass(frozen=True)
class _CapturePointError:
    feet: tuple[str, ...]
    body: str | int

    def __call__(
        self, sys: System, state: State, ctrl: Array, time_constant: Array | None
    ) -> Array:
        support = _positions(sys, state, self.feet).mean(0)
        com_offset = frame_queries.center_of_mass(sys, state, self.body) - support
        if time_constant is None:
            time_constant = jnp.sqrt(
                jnp.maximum(com_offset[2], _MIN_PENDULUM_HEIGHT) / jnp.linalg.norm(sys.gravity)
            )
        return (
            com_offset
            + time_constant * frame_queries.center_of_mass_velocity(sys, state, self.body)
        )[:2]


def capture_point(
    feet: Sequence[str],
    weight: Weight = 1.0,
    *,
    time_constant: ArrayLike | None = None,
    body: str | int | None = None,
) -> Cost:
    """The x and y [m] of the capture point, less those of the mean of the frames `feet`.

    That point is the centre of mass plus `time_constant` [s] times its velocity. The default is
    sqrt(height / gravity), with the height of the centre of mass over the feet.
    body: the robot's topmost body, if the model holds other things that have mass.
    """
    if time_constant is not None:
        time_constant = non_negative_scalar("time_constant", time_constant, "a time in seconds")
    error = _CapturePointError(name_list("feet", feet), body or 0)
    return least_squares("capture_point", weight, error, time_constant, "time_constant")


@jax.tree_util.register_static
@dataclass(frozen=True)
class _GaitError:
    feet: tuple[str, ...]

    def __call__(self, sys: System, state: State, ctrl: Array, params: Any) -> Array:
        phases, frequency, duty, lift, ground = params
        cycles = frequency * state.time - phases
        swing_phase = (cycles - jnp.floor(cycles)) / (1 - duty)
        rise = jnp.where(swing_phase < 1, jnp.sin(np.pi * swing_phase), 0.0)
        desired = target_at(ground, state.time) + target_at(lift, state.time) * rise
        error: Array = _positions(sys, state, self.feet)[:, 2] - desired
        return error


def gait(
    feet: Sequence[str],
    phases: Weight,
    weight: Weight = 1.0,
    *,
    frequency: ArrayLike = 2.0,
    lift: Target = 0.06,
    duty: Weight = 0.5,
    ground: Target = 0.0,
) -> Cost:
    """The height [m] of each frame in `feet`, less that of a foot that swings to a clock.

    phases: when each foot lifts off, as a share of the cycle that starts at time 0. To trot, give
        diagonal feet the same phase, and the two pairs 0 and 0.5.
    frequency: cycles per second. duty: the share of a cycle for which a foot stands.
    ground [m]: the frame's z in the world when its foot stands.
    lift [m]: the top, above that, of the half sine that it swings along.

    `frequency` is a scalar, and `phases` has one number for each foot. The others may be either.
    """
    feet = name_list("feet", feet)
    shapes = (), (len(feet),)
    params = {
        "phases": finite("phases", phases),
        "frequency": non_negative_scalar("frequency", frequency, "a gait"),
        "duty": references.as_target("duty", non_negative("duty", duty), *shapes),
        "lift": references.as_target("lift", lift, *shapes),
        "ground": references.as_target("ground", ground, *shapes),
    }
    checks.check_shape("phases", params["phases"], shapes[1], "this list of feet")
    if not is_tracer(params["duty"]) and np.any(params["duty"] >= 1):
        raise ArgumentError(f"duty must be below 1, not {duty}. To stand still, give lift=0.")
    return least_squares("gait", weight, _GaitError(feet), (*params.values(),), *params)
