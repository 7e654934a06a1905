"""Planning through the user's own dynamics. They are no kernel, so XLA can run a network."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.checks import accepts, name_of
from kinegrad.compiler.api import reads
from kinegrad.control.costs.arguments import as_params
from kinegrad.control.costs.terms import user_function
from kinegrad.control.solvers.ilqr.lq_model import AffinePolicy, LineSearchStep
from kinegrad.control.transcription import speed_filter
from kinegrad.control.transcription.knots import Knots, Physics, forward_pass, state_at
from kinegrad.dynamics.model.state import Flag, State, checked
from kinegrad.dynamics.smooth.actuation.actuators import control_bounds
from kinegrad.dynamics.stepping import Motion, motion_of
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError

_FIXED_FIELDS = ("mocap_pos", "mocap_quat", "qfrc_applied", "xfrc_applied", "eq_active")


@jax.tree_util.register_pytree_node_class
class Dynamics:
    """Your own `fn(sys, state, ctrl, params)`, which returns the `State` one `sys.timestep` later.

    It sets `qpos`, `qvel` and `act`; the planner advances `time` and `ctrl`.
    params: any pytree of arrays, such as a network's weights. It is traced, so new values cause
        no recompile, and a plan can be differentiated by them.
    """

    def __init__(self, fn: Callable[..., State], params: Any = None) -> None:
        if not callable(fn) or not (accepts(fn, 4) or (params is None and accepts(fn, 3))):
            raise ArgumentError(
                f"dynamics must be a function of (sys, state, ctrl), or mpc.Dynamics(fn, params) "
                f"with fn(sys, state, ctrl, params), but {name_of(fn)} is not."
            )
        self.fn: Callable[..., Any] = user_function(fn)
        self.takes_params = params is not None or not accepts(fn, 3)
        self.params = as_params(params)

    def tree_flatten(self) -> tuple[tuple[Any, Any], bool]:
        return (self.fn, self.params), self.takes_params

    @classmethod
    def tree_unflatten(cls, takes_params: bool, leaves: Any) -> Dynamics:
        dynamics = object.__new__(cls)
        (dynamics.fn, dynamics.params), dynamics.takes_params = leaves, takes_params
        return dynamics

    def __call__(self, sys: System, state: State, ctrl: ArrayLike) -> State:
        """One step under `ctrl` (nu,), as the planner takes it."""
        ctrl = checks.as_floats("ctrl", ctrl, (sys.nu,))
        extra = (self.params,) if self.takes_params else ()
        after = self.fn(sys, state, ctrl, *extra)
        if not isinstance(after, State):
            raise ArgumentError(
                f"dynamics must return a State, not {type(after).__name__}. "
                "Use state.replace(qpos=..., qvel=...)."
            )
        after = checked(sys.structure, after, "the next state")
        finite = jnp.isfinite(after.qpos.sum() + after.qvel.sum() + after.act.sum())
        flags = jnp.where(finite, after.flags, after.flags | Flag.DIVERGED.value)
        time = state.time + sys.timestep
        return dataclasses.replace(after, time=time, ctrl=ctrl, flags=flags | state.flags)


def physics_of(dynamics: Dynamics | None, max_speed: Array | None) -> Physics | UserPhysics:
    if dynamics is None:
        return Physics(jnp.zeros(()), max_speed)
    return UserPhysics(dynamics, max_speed)


def as_dynamics(dynamics: Any) -> Dynamics | None:
    return dynamics if dynamics is None or isinstance(dynamics, Dynamics) else Dynamics(dynamics)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class UserPhysics:
    """`Dynamics`, with the methods of `knots.Physics`."""

    dynamics: Dynamics
    max_speed: Array | None = None

    def reads_last_control(self, sys: System, state: State) -> bool:
        """Whether the dynamics read `state.ctrl`. Raises if they change a field held fixed."""

        def inputs(*names: str) -> set[str]:
            """The state's fields that these depend on, and "other" for any other input."""

            def fields(dynamics: Dynamics, *args: Any) -> Any:
                return motion_of(dynamics(*args), names)

            dynamics, system, read, ctrl = reads(fields, self.dynamics, sys, state, state.ctrl)
            others = ctrl or any(jax.tree.leaves((dynamics, system)))
            return {name for name, flag in {**vars(read), "other": others}.items() if flag}

        if not inputs(*_FIXED_FIELDS) <= {*_FIXED_FIELDS}:
            raise ArgumentError(
                f"A plan holds {', '.join(_FIXED_FIELDS)} fixed, but dynamics changes one of them. "
                "Return state.replace(qpos=..., qvel=..., act=...)."
            )
        return "ctrl" in inputs("qpos", "qvel", "act")

    def limits(self, sys: System, state: State) -> tuple[Array, Array]:
        return control_bounds(sys)

    def limits_and_jacobians(
        self, sys: System, state: State, knots: Knots
    ) -> tuple[Array, Array, Any]:
        return *control_bounds(sys), None

    def advance(self, sys: System, state: State, knots: Knots, ctrl: Array) -> Motion:
        def substep(motion: Motion, _: None) -> Any:
            return motion_of(self.dynamics(sys, state_at(state, motion), ctrl), (*motion,)), None

        first = motion_of(state) | {"ctrl": state.ctrl}
        return motion_of(state_at(state, jax.lax.scan(substep, first, length=knots.substeps)[0]))

    def rollout(self, sys: System, start: State, knots: Knots, controls: Array) -> Motion:
        def knot_step(knot: Motion, ctrl: Array) -> Any:
            reached = self.advance(sys, state_at(start, knot), knots, ctrl)
            return reached | {"ctrl": ctrl}, reached

        after: Motion = jax.lax.scan(knot_step, motion_of(start) | {"ctrl": start.ctrl}, controls)[
            1
        ]
        return after

    def rollout_policy(
        self, sys: System, start: State, knots: Knots, policy: AffinePolicy, step: LineSearchStep
    ) -> Any:
        def advance(state: State, ctrl: Array, _: Any) -> tuple[Array, Motion]:
            if self.max_speed is None:
                return ctrl, self.advance(sys, state, knots, ctrl)
            return self._filtered(sys, state, ctrl, knots.substeps)

        return forward_pass(
            sys.structure, start, knots, policy, step, advance, lambda _: control_bounds(sys)
        )

    def safe_control(self, sys: System, state: State, ctrl: Array, steps: Array) -> Array:
        return self._filtered(sys, state, ctrl, steps)[0]

    def _filtered(self, sys: System, state: State, ctrl: Array, steps: Any) -> tuple[Array, Motion]:
        assert self.max_speed is not None
        return speed_filter.filter_dynamics(sys, self.dynamics, state, ctrl, steps, self.max_speed)

    def linearize(
        self,
        sys: System,
        state: State,
        knots: Knots,
        ctrl: Array,
        listed: Motion,
        simplified: Array,
        coarse: bool,
    ) -> tuple[Array, Array]:
        s, n = sys.structure, knots.width(sys.structure)

        def reached(change: Array) -> State:
            perturbed, applied = knots.integrate(s, state, change[:n]), ctrl + change[n:]
            return state_at(state, self.advance(sys, perturbed, knots, applied), ctrl=applied)

        end, pushforward = jax.linearize(reached, jnp.zeros(n + s.nu))
        to_tangent = jax.linearize(lambda x: knots.deviation(s, x, end), end)[1]
        jacobian = jax.vmap(lambda change: to_tangent(pushforward(change)), 0, 1)(jnp.eye(n + s.nu))
        return jacobian, knots.deviation(s, end, state_at(state, listed))
