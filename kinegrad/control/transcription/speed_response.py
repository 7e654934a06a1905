"""The speed filter's linear models of how a control moves the joints. They have no contacts."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.control.constraints.speed_limits import lagging_dofs
from kinegrad.dynamics.forward import configuration_of
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.enums import DynType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries import reactions
from kinegrad.dynamics.smooth.actuation import actuators
from kinegrad.dynamics.smooth.actuation.transmissions import transmissions
from kinegrad.dynamics.smooth.bodies import place_bodies
from kinegrad.dynamics.smooth.mass_matrix import crba
from kinegrad.dynamics.stepping import Motion
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import clamp, rows
from kinegrad.numerics.linalg import dense_spd_solve

_EQUALITY_INERTIA = 100.0  # of the inertia that an equality moves, which is added to lock it
_LEAST_LOOKAHEAD = 0.02  # [s]


class _LinearActuation:
    """The mass matrix and the actuators' affine forces, for an implicit step of `duration` [s]."""

    def __init__(self, model: Model, state: State, duration: Any) -> None:
        s, configuration = model.structure, configuration_of(state)
        model = dataclasses.replace(model, pins_intact=jnp.array(True))  # each step checks them
        bodies = place_bodies(model, configuration)
        mass = crba(model, bodies)
        if (equalities := reactions.equality_stiffness(model, state, mass)) is not None:
            mass += _EQUALITY_INERTIA * equalities
        length, moment = transmissions(model, configuration, bodies.kin)
        self.gain, self.bias, self.per_length, self.per_velocity = actuators.linearize_force(
            model, length, moment @ state.qvel
        )
        self.moment = moment
        self.is_direct = (s.actuator_dyntype == DynType.NONE) & actuators.is_enabled(s)
        self.force_per_ctrl = moment.T * jnp.where(self.is_direct, self.gain, 0.0)
        resistance = jnp.maximum(-self.per_velocity - self.per_length * duration / 2, 0.0)
        self.damping = jnp.diag(jnp.abs(model.dof_damping)) + (moment.T * resistance) @ moment
        self.damped_mass = mass + duration * self.damping


def immediate_response(model: Model, state: State, duration: Any) -> tuple[Array, Array]:
    """(nv, nu) each, per unit of control: the velocity after one implicit step, and the force."""
    linear = _LinearActuation(model, state, duration)
    response = duration * dense_spd_solve(linear.damped_mass, linear.force_per_ctrl)
    return response, linear.force_per_ctrl


class ActivationLag:
    """The joints whose force follows the control through a filter or an integrator.

    They cannot stop accelerating at once. So their limits apply to the velocity plus the
    acceleration times a lookahead, which is a control barrier function of relative degree two.
    """

    def __init__(self, model: Model, state: State, steps: Any, bounds: tuple[Array, Array]) -> None:
        s, h = model.structure, model.structure.timestep
        self.dofs = lagging_dofs(s)
        self._model, self._start, self._steps = model, state, steps
        self._linear = _LinearActuation(model, state, h)
        self._compliance = h * dense_spd_solve(self._linear.damped_mass, jnp.eye(s.nv))

        # In each step, an activation changes by `rise * ctrl - decay * act`.
        filters = np.isin(s.actuator_dyntype, [DynType.FILTER, DynType.FILTEREXACT])
        integrates = s.actuator_dyntype == DynType.INTEGRATOR
        self._lags = (filters | integrates) & actuators.is_enabled(s)
        time_constant = jnp.where(filters, model.actuator_dynprm[:, 0], 1.0)
        self._decay = jnp.where(filters, -jnp.expm1(-h / time_constant), 0.0)
        self._rise = jnp.where(self._lags, jnp.where(integrates, h, self._decay), 0.0)

        # With less than half of the hold, the acceleration would alternate in sign. Under a
        # bounded control, an activation may also take its time constant to fall.
        slowest = jnp.where(filters & jnp.isfinite(bounds[1] - bounds[0]), time_constant, 0.0).max()
        self._steps_ahead = (jnp.maximum(steps * h / 2, _LEAST_LOOKAHEAD) + slowest) / h

    def foreseen(self, before: Motion, velocity: Array) -> Array:
        """(nv,): what the limits apply to, for a step from `before` that ends at `velocity`."""
        change = velocity - before["qvel"] + self._compliance @ self._windup(before)
        return velocity + jnp.where(self.dofs, self._steps_ahead * change, 0.0)

    def _windup(self, motion: Motion) -> Array:
        """(nv,): the force that saturation cuts off. It must be undone before the rest can fall."""
        model, linear, s = self._model, self._linear, self._model.structure
        moved = manifold.difference(s, dataclasses.replace(self._start, **motion), self._start)
        force = linear.gain * rows(motion["act"], np.maximum(s.actuator_actadr, 0)) + linear.bias
        force += linear.per_length * (linear.moment @ moved[: s.nv])
        force += linear.per_velocity * (linear.moment @ moved[s.nv : 2 * s.nv])
        force = jnp.where(self._lags, force, 0.0)
        is_limited = self._lags & s.actuator_forcelimited
        applied = jnp.where(is_limited, clamp(force, *model.actuator_forcerange.T), force)
        applied, ranges = applied @ linear.moment, rows(model.jnt_actfrcrange, s.dof_jntid)
        is_limited = self.dofs & s.jnt_actfrclimited[s.dof_jntid]
        return force @ linear.moment - jnp.where(is_limited, clamp(applied, *ranges.T), applied)

    def response(self, at_step: Array) -> tuple[Array, Array]:
        """As `immediate_response`, of what is `foreseen` after each dof's own step (nv,)."""
        linear, h = self._linear, self._model.structure.timestep
        force_per_act = linear.moment.T * linear.gain
        stiffness = (linear.moment.T * jnp.maximum(-linear.per_length, 0.0)) @ linear.moment

        def one_step(k: Array, carry: tuple[Array, ...]) -> Any:
            act, travel, velocity, response = carry
            force = force_per_act * act - stiffness @ travel - linear.damping @ velocity
            change = self._compliance @ force
            velocity += change
            foreseen = velocity + jnp.where(self.dofs[:, None], self._steps_ahead * change, 0.0)
            response = jnp.where((at_step == k)[:, None], foreseen, response)
            return act + self._rise - self._decay * act, travel + h * velocity, velocity, response

        zero = jnp.zeros_like(force_per_act)
        start = jnp.asarray(linear.is_direct, zero.dtype), zero, zero, zero
        return loops.for_range(0, self._steps, one_step, start)[-1], linear.force_per_ctrl
