"""The terms that keep a biped on the periodic orbit of the linear inverted pendulum.

The pendulum is that of Kajita et al. (2001). Feet are placed from its capture point (Pratt et al.
2006), which also stands in for what lies beyond the horizon. No term reads where the robot is or
which way it faces. Weights are for residuals in SI units.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.control.costs.terms import Term
from kinegrad.control.costs.walking.command import Command
from kinegrad.control.costs.walking.shared_terms import (
    BodyMotion,
    Dofs,
    Markers,
    demanded_force,
    foot_speeds,
    measure,
    term,
)
from kinegrad.dynamics.legged.biped_stance import BipedStance
from kinegrad.dynamics.legged.gaits import Gait
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System
from kinegrad.numerics.arrays import cat, clamp, rows
from kinegrad.numerics.linalg import matvec

# From time 0, each of these grows to its full size between these two numbers of cycles.
_LOADING, _SWAYING, _STEPPING, _TRAVELLING = (0.0, 0.5), (0.25, 1.25), (0.5, 1.5), (1.0, 2.5)
_MIN_TRANSFER = 0.05  # of a cycle: the least time in which the weight moves to the other foot
_MID_STANCE_EMPHASIS = 0.5  # of a foot's placement then, since it can no longer be moved
_HALF_A_KNOT = 0.005  # [s]


def _ramp(gait: Gait, time: Array, span: tuple[float, float]) -> Array:
    share = jnp.clip((gait.frequency * time - span[0]) / (span[1] - span[0]), 0.0, 1.0)
    return share**2 * (3 - 2 * share)


class SoftGait(Gait):
    """A gait that starts gradually, and whose feet leave and meet the ground at rest."""

    def rise(self, time: Array) -> Array:
        swing, _ = self.progress(time)
        rise: Array = _ramp(self, time, _STEPPING) * self.lift * jnp.sin(np.pi * swing) ** 2
        return rise

    def angle(self, time: Array) -> Array:
        """(2,) [rad]: each foot's phase, which is 0 in the middle of its stance."""
        angle: Array = 2 * np.pi * (self.frequency * time - self.phases + self.duty / 2)
        return angle

    def support(self, time: Array) -> Array:
        """(2,): each foot's share of the weight, which changes hands in double support."""
        transfer = jnp.maximum(self.duty - 0.5, _MIN_TRANSFER)
        bears = jnp.clip(jnp.cos(self.angle(time)) / jnp.sin(np.pi * transfer), -1.0, 1.0)
        stepping = jnp.where(self.lift > 0, _ramp(self, time, _STEPPING), 0.0)
        return 0.5 + stepping * (bears - bears[::-1]) / 4


class Orbit(NamedTuple):
    """Steady walking, in the heading frame."""

    markers: Markers
    command: Command
    gait: SoftGait
    footprints: Any
    pendulum_time: Any

    def travel(self, time: Array) -> Array:
        """The share of the command that applies."""
        return jnp.where(self.gait.lift > 0, _ramp(self.gait, time, _TRAVELLING), 0.0)

    def sway(self, time: Array) -> tuple[Array, Array]:
        """(2,) each: the centre of mass's offset to the side of its path, and the rate of that.

        The centre of pressure is a square wave, of which the pendulum passes little but the first
        harmonic.
        """
        rate, angle = 2 * np.pi * self.gait.frequency, self.gait.angle(time)
        gain = 2 / np.pi / (1 + (rate * self.pendulum_time) ** 2)
        gain *= (self.gait.lift > 0) * _ramp(self.gait, time, _SWAYING)
        amplitudes = gain * self.footprints * np.array([0.0, 1.0])
        return jnp.cos(angle) @ amplitudes, -rate * jnp.sin(angle) @ amplitudes

    def lean(self, time: Array) -> Array:
        """(2,): the centre of mass's offset towards the inside of a turn."""
        (forward, left), turn = self.command.at(time)
        acceleration = self.travel(time) ** 2 * turn * jnp.stack([-left, forward])
        return jnp.multiply(self.pendulum_time**2, acceleration)

    def velocity_error(self, now: BodyMotion, time: Array) -> Array:
        """(2,): that of the centre of mass."""
        desired = self.travel(time) * self.command.at(time)[0] + self.sway(time)[1]
        return now.com_velocity[:2] @ now.heading - desired


def orbit_of(legs: BipedStance, command: Command, gait: SoftGait) -> Orbit:
    return Orbit(Markers.of(legs), command, gait, legs.footprints, legs.pendulum_time)


def _velocity_error(sys: System, state: State, ctrl: Array, params: tuple[Orbit]) -> Array:
    (orbit,) = params
    now = measure(sys, state, orbit.markers)
    return cat(orbit.velocity_error(now, state.time), now.com_velocity[2:])


def velocity(orbit: Orbit, weight: Any) -> Term:
    """(3,): the velocity of the centre of mass in the heading frame, less the orbit's."""
    return term("velocity", weight, _velocity_error, orbit)


def _turn_error(sys: System, state: State, ctrl: Array, params: tuple[Orbit]) -> Array:
    (orbit,) = params
    desired = orbit.travel(state.time) * orbit.command.at(state.time)[1]
    return measure(sys, state, orbit.markers).spin[2] - desired


def turn(orbit: Orbit, weight: Any) -> Term:
    """(): the base's rate of yaw, less the command."""
    return term("turn", weight, _turn_error, orbit)


def _placement_error(sys: System, state: State, ctrl: Array, params: tuple[Orbit]) -> Array:
    (orbit,), time = params, state.time
    now = measure(sys, state, orbit.markers)
    speeds = orbit.travel(time) * foot_speeds(orbit.command, orbit.footprints, time)
    desired = orbit.footprints + orbit.gait.lead(time)[:, None] * speeds - orbit.sway(time)[0]
    desired += orbit.pendulum_time * orbit.velocity_error(now, time) - orbit.lean(time)
    standing = (1 + jnp.cos(orbit.gait.angle(time))) / 2
    emphasis = 1 - (1 - _MID_STANCE_EMPHASIS) * standing
    error: Array = emphasis[:, None] * ((now.feet - now.com)[:, :2] @ now.heading - desired)
    return error


def foot_placement(orbit: Orbit, weight: Any) -> Term:
    """(2, 2): each foot's x and y from the capture point, less those on the orbit."""
    return term("placement", weight, _placement_error, orbit)


def _sole_error(sys: System, state: State, ctrl: Array, params: tuple[Orbit, Array]) -> Array:
    (orbit, axes), time = params, state.time
    now = measure(sys, state, orbit.markers)
    forward, up = (matvec(now.foot_rot, axes[:, :, k])[:, :2] for k in (0, 2))
    yaw = orbit.travel(time) * orbit.command.at(time)[1] * orbit.gait.lead(time)
    return cat(up, (forward @ now.heading[:, 1] - jnp.sin(yaw))[:, None])


def foot_orientation(legs: BipedStance, orbit: Orbit, weight: Any) -> Term:
    """(2, 3): the sines of each sole's tilts, and of its yaw from the base, less the orbit's."""
    return term("sole", weight, _sole_error, orbit, legs.foot_axes)


def _crowding(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    markers, side, least = params
    now = measure(sys, state, markers)
    return jnp.minimum(side @ now.feet[:, :2] @ now.heading[:, 1] - least, 0.0)


def foot_separation(legs: BipedStance, least: float, weight: Any) -> Term:
    """(): by how much the feet are less than `least` [m] apart, from side to side."""
    return term("separation", weight, _crowding, Markers.of(legs), legs.side, least)


def _limit_violation(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    dofs, pose, slack = params
    moved = rows(manifold.position_difference(sys.structure, state.qpos, pose), list(dofs))
    return moved - clamp(moved, *slack)


def joint_limits(legs: BipedStance, weight: Any) -> Term:
    """How far the legs' joints are into the margins of their ranges."""
    dofs = np.flatnonzero(legs.in_leg)
    params = Dofs(dofs.tolist()), legs.qpos, legs.slack[:, dofs]
    return term("limits", weight, _limit_violation, *params)


def _effort_error(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    dofs, pose, gait, gear, loads, duration = params
    s, time = sys.structure, state.time
    in_leg = np.isin(np.arange(s.nv), dofs)
    of_leg = np.repeat(in_leg[s.jnt_dofadr], np.diff([*s.jnt_qposadr, s.nq]))
    halfway = manifold.move_position(s, state.qpos, _HALF_A_KNOT * state.qvel)
    seen = dataclasses.replace(
        state, qpos=jnp.where(of_leg, halfway, pose), qvel=jnp.where(in_leg, state.qvel, 0.0)
    )
    load = _ramp(gait, time, _LOADING) * gait.support(time) @ loads
    error: Array = gear * demanded_force(sys, seen, ctrl, duration) - load
    return error


def effort(legs: BipedStance, gait: SoftGait, weight: np.ndarray) -> Term:
    """(nu,): each actuator's torque, less that which bears its leg's share of the weight.

    So the cheapest control already unloads the foot that is due to swing, which no gradient through
    a loaded contact would suggest. A leg's servo is charged for its torque halfway through a knot.
    Any other servo is charged only for moving its setpoint, and so holds its joint for free.
    weight: (nv,). An actuator that is not on a hinge or a slide gets the legs' mean.
    """
    on_joint, dofs = legs.actuator_dofs >= 0, legs.actuator_dofs
    weights = np.where(on_joint, weight[dofs], weight[np.concatenate(legs.dofs)].mean())
    sharing = (dofs == dofs[:, None]).sum(1)
    loads = np.where(on_joint, legs.single_support[:, dofs] / sharing, 0.0)
    in_leg = Dofs(np.flatnonzero(legs.in_leg).tolist())
    params = in_leg, legs.qpos, gait, legs.gear, loads, legs.time_scale / 4
    return term("effort", weights, _effort_error, *params)
