"""`Health`: one signal for all that can go wrong in a running controller."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntFlag
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.compiler import kernel
from kinegrad.control.constraints.terms import Constraint
from kinegrad.control.mpc.plan_result import Plan
from kinegrad.control.solvers.problem import Status
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System

_USABLE_SHARE = 0.5  # of a plan's duration. Its end is shaped by the horizon, not by the task.
_IMMINENT_KNOTS = 3  # later ones will be replanned before the plant gets there
# A few iterations a call leave small violations, so only larger ones count: this much in the
# constraint's units, or this share of what it declares to be a large violation, if that is less.
_NOTABLE_VIOLATION, _NOTABLE_SHARE = 0.01, 0.1
_NOTABLE_SPEED = 1.05  # times `max_speed`


class Health(IntFlag):
    """What is wrong with a controller at present. It is falsy when all is well.

    STALE_PLAN: the control comes from the second half of a plan, or there is no good plan.
    OVERRUN: the last solve exceeded `time_budget`, or is later than the background predicted. With
        neither, it outlasted the usual period between the calls of a plant in real time.
    CONSTRAINT_VIOLATED: the plant violates a constraint or is about to, the plan misses a final
        constraint, or the constraints cannot be met.
    SOLVE_FAILED: the last solve failed, so the last good plan stays in force.
    BAD_MEASUREMENT: the last measurement was not finite, or had diverged.
    COMPILING: a change is being compiled, and calls replan without it meanwhile.
    """

    OK = 0
    STALE_PLAN = 1
    OVERRUN = 2
    CONSTRAINT_VIOLATED = 4
    SOLVE_FAILED = 8
    BAD_MEASUREMENT = 16
    COMPILING = 32

    def __str__(self) -> str:
        return str(self.name)

    def __format__(self, spec: str) -> str:
        return format(self.value if spec.endswith(tuple("bdx")) else str(self), spec)


OF_PLANT = (Health.STALE_PLAN | Health.BAD_MEASUREMENT).value  # each measurement renews these


def _bit(flag: Health, condition: Any) -> Array:
    return jnp.where(condition, jnp.int32(flag.value), jnp.int32(0))


def of_following(plan: Plan, age: Array, valid: Array) -> Array:
    """The bits for a control that is taken from `plan`, `age` seconds after its start."""
    used_up = age > _USABLE_SHARE * len(plan.controls) * plan.dt
    stale = used_up | (plan.status == Status.NON_FINITE)
    return _bit(Health.STALE_PLAN, stale) | _bit(Health.BAD_MEASUREMENT, ~valid)


def of_solve(
    sys: System,
    plan: Plan,
    constraints: Sequence[Constraint],
    max_speed: Any,
    tolerance: Any,
    valid: Array,
) -> Array:
    """The bits for a solve from a measurement that may be `valid`, with its result `plan`.

    max_speed: (nv,) or None. tolerance: the solver's own, for constraints.
    """
    sys, plan, constraints = jax.lax.stop_gradient((sys, plan, constraints))
    failed = plan.status == Status.NON_FINITE
    violated = (plan.status == Status.INFEASIBLE) & (plan.violation > _NOTABLE_VIOLATION)
    if max_speed is not None:
        speeds = jnp.abs(plan.states.qvel[:_IMMINENT_KNOTS])
        violated |= jnp.any(speeds > _NOTABLE_SPEED * max_speed)
    for constraint in constraints:
        knots = slice(-1, None) if constraint.final else slice(_IMMINENT_KNOTS)
        controls = plan.controls[knots]
        states = plan.states[knots if constraint.final else slice(len(controls))]
        worst = jax.vmap(_violation, (None, None, 0, 0))(constraint, sys, states, controls).max()
        notable = min(_NOTABLE_VIOLATION, _NOTABLE_SHARE * constraint.violation_scale)
        violated |= worst > jnp.maximum(notable, tolerance)
    return _bit(Health.SOLVE_FAILED, failed & valid) | _bit(
        Health.CONSTRAINT_VIOLATED, violated & ~failed
    )


@kernel
def _violation(constraint: Constraint, sys: System, state: State, ctrl: Array) -> Array:
    values = constraint(sys, state, ctrl)
    return (jnp.abs(values) if constraint.is_equality else values).max(initial=0.0)
