"""`Filter`: the interface and the argument checks that the EKF, the UKF and the MHE share."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.dynamics import overflow
from kinegrad.dynamics.collision.capacity import check_overflow
from kinegrad.dynamics.model.state import State, checked
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.estimators.estimates import Estimates
from kinegrad.estimators.filtering import standard_deviations, turns
from kinegrad.estimators.filtering.beliefs import Belief
from kinegrad.estimators.filtering.sensor_functions import Measure
from kinegrad.estimators.filtering.state_space import StateSpaceModel
from kinegrad.estimators.filtering.turns import TurnCorrection
from kinegrad.estimators.unknowns import Unknown
from kinegrad.numerics.jax_shims import is_eager, is_tracer
from kinegrad.numerics.precision import full_precision
from kinegrad.numerics.trees import bytes_of

_START_STD = 0.1  # of the state, in SI units
_PARAMETER_STD = 0.3  # as a fraction of a parameter's typical magnitude


class Filter:
    """A filter's methods are pure, compile once, and work under `jit`, `vmap` and `scan`.

    sensors: what a measurement holds, end to end: names of the model's sensors, "qpos" or "qvel".
        By default, all its sensors. Or a function `sensors(sys, state)` that predicts it,
        whose captured values are read when the filter is built.
    noise: the standard deviation of a measurement, in its own unit: one number, one for each entry,
        or a dictionary by sensor. A quaternion's is in radians. By default, each sensor's `noise`
        attribute.
    process_noise: how far the truth wanders from the model in one second, as a deviation. A number
        is for the velocities. A dictionary has "qpos", "qvel", "act" or names of parameters.
    params: the parameters to track: names of fields, `sysid.param(...)` and `sysid.bias(...)`.
    substeps: physics steps from one measurement to the next. `dt` [s] is their time.
    outliers: if given, an entry that is off by more deviations than this counts for less.
    """

    def __init__(
        self,
        sys: System,
        sensors: str | Sequence[str | int] | Measure | None = None,
        *,
        noise: Any = None,
        process_noise: Any = 0.1,
        params: Sequence[str | Unknown] = (),
        substeps: int = 1,
        outliers: float | None = None,
    ) -> None:
        check_system(sys)
        if not sys.nv:
            raise ArgumentError("The model has no joints, so it has no state to estimate.")
        substeps = checks.positive_integer("substeps", substeps)
        checks.check_fits("substeps", substeps, 2 * sys.nv * sys.qpos0.itemsize)  # accelerations
        self._model = model = StateSpaceModel(sys, params, sensors, substeps)
        self.dt, self.names = substeps * sys.timestep, tuple(model.space.names)
        self._outliers = None if outliers is None else checks.positive_float("outliers", outliers)
        self._measurement_covariance = np.diag(
            standard_deviations.measurement_std(model, noise) ** 2
        )
        velocities = slice(sys.nv, 2 * sys.nv)
        process_std = standard_deviations.state_std(
            model, "process_noise", process_noise, np.zeros(model.size), velocities
        )
        self._process_covariance = np.diag(process_std**2 * self.dt)
        self._compiled: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": {}}

    def start(self, state: State | None = None, std: Any = _START_STD) -> Belief:
        """The belief before any measurement, by default at qpos0.

        std: one deviation for the whole state, in SI units, one for each coordinate of the
            covariance, or a dictionary as for `process_noise`. A parameter that is given none has
            that of its prior, or else 30% of its size.
        """
        model, space = self._model, self._model.space
        state = checked(model.s, model.sys.state() if state is None else state)
        checks.check_finite("state", jnp.concatenate([state.qpos, state.qvel, state.act]))
        has_prior = space.prior_weight > 0
        parameter_std = np.where(
            has_prior,
            np.where(has_prior, space.prior_weight, 1) ** -0.5,
            _PARAMETER_STD * space.scales(space.initial),
        )
        default = np.r_[np.full(model.state_size, _START_STD), parameter_std]
        std = standard_deviations.state_std(model, "std", std, default, slice(model.state_size))
        values = np.where(has_prior, space.prior_mean, space.initial)
        mean, covariance, zero = (jnp.asarray(x, float) for x in (values, np.diag(std**2), 0.0))
        unread = jnp.full(model.outputs, jnp.nan, float) if model.has_angles else None
        return self._with_memory(Belief(state, mean, covariance, zero, _angle_readings=unread))

    def predict(self, belief: Belief, ctrl: ArrayLike | None = None) -> Belief:
        """The belief `dt` later, under `ctrl` (nu,). By default the last control is held."""
        return self._call(self._predict, belief, self._control(belief, ctrl))

    def update(self, belief: Belief, measurement: Any) -> Belief:
        """The belief after a measurement of its state.

        measurement: a vector of the readings, in the order of `sensors`, or a dictionary by sensor.
            An entry that is NaN, a sensor that is left out, or None is missing. A hinge's angle
            may wrap, as to (-pi, pi], and the estimate still counts its turns.
        """
        self._check(belief)
        return self._call(self._observe, belief, self._measurement(measurement, ()))

    def step(self, belief: Belief, ctrl: ArrayLike | None, measurement: Any) -> Belief:
        """`predict` under the control that was applied, then `update` with what was read after."""
        arguments = self._control(belief, ctrl), self._measurement(measurement, ())
        return self._call(self._step, belief, *arguments)

    def run(self, belief: Belief, ctrls: ArrayLike, measurements: Any) -> Belief:
        """The T beliefs after each `step` with `ctrls` (T, nu) and `measurements` (T, ...)."""
        return self._call(self._run, belief, *self._series(belief, ctrls, measurements))

    def system(self, belief: Belief) -> System:
        """The system with the tracked parameters, as for `controller(belief.state, sys=...)`."""
        self._check(belief)
        fields = self._jitted(self._fields)(belief.parameters)
        return System(**fields | {"structure": self._model.s})

    def values(self, belief: Belief) -> Estimates:
        """The tracked parameters by name, as in `Fit.values`."""
        self._check(belief)
        return self._model.space.by_name(belief.parameters, fill_from_model=True)

    def _jitted(self, method: Callable[..., Any]) -> Any:
        if method.__name__ not in self._compiled:
            self._compiled[method.__name__] = jax.jit(full_precision(method))
        return self._compiled[method.__name__]

    def _call(self, method: Callable[..., Belief], belief: Belief, *arguments: Any) -> Belief:
        result: Belief = self._jitted(method)(self._with_own_readings(belief), *arguments)
        if self._model.can_overflow:
            check_overflow(self._model.s, result.state)
        return result

    def _with_own_readings(self, belief: Belief) -> Belief:
        """A belief may come from a filter with other sensors, whose readings say nothing here."""
        model = self._model
        if not model.has_angles or np.shape(belief._angle_readings) == (model.outputs,):
            return belief
        return dataclasses.replace(belief, _angle_readings=jnp.full(model.outputs, jnp.nan, float))

    def _fields(self, parameters: Array) -> dict[str, Any]:
        return vars(self._model.system(parameters)) | {"structure": None}

    def _check(self, belief: Belief) -> None:
        checks.check_type("belief", belief, Belief, "the filter's start(state)")
        checks.check_shape(
            "belief.covariance", belief.covariance, self._process_covariance.shape, "this filter"
        )

    def _control(self, belief: Belief, ctrl: Any) -> Any:
        self._check(belief)
        if ctrl is None:
            return belief.state.ctrl
        checks.check_finite("ctrl", ctrl := checks.as_floats("ctrl", ctrl, belief.state.ctrl.shape))
        return ctrl

    def _measurement(self, measurement: Any, leading: tuple[int, ...]) -> Any:
        model = self._model
        if measurement is None:
            return checks.as_floats("measurement", np.full((*leading, model.outputs), np.nan))
        if not isinstance(measurement, Mapping):
            y = checks.as_floats("measurement", measurement)
            y = y[..., None] if y.shape == leading and model.outputs == 1 else y
            checks.check_shape("measurement", y, (*leading, model.outputs), "this filter")
            return y
        if unknown := [name for name in measurement if name not in model.parts]:
            raise checks.unknown_name("sensor of this filter", unknown[0], model.parts)
        parts = []
        for name, part in model.parts.items():
            shape = (*leading, part.stop - part.start)
            y = checks.as_floats(
                name, np.full(shape, np.nan) if measurement.get(name) is None else measurement[name]
            )
            parts.append(y[..., None] if y.shape == leading else y)
            checks.check_shape(f"measurement[{name!r}]", parts[-1], shape, "this filter")
        return (jnp if any(map(is_tracer, parts)) else np).concatenate(parts, -1)

    def _series(self, belief: Belief, ctrls: Any, measurements: Any) -> tuple[Any, Any]:
        self._check(belief)
        ctrls = checks.as_array("ctrls", ctrls)
        checks.check_shape("ctrls", ctrls, (*ctrls.shape[:1], self._model.s.nu))
        if is_eager():  # under jit, what nothing reads is never stored
            checks.check_fits("len(ctrls)", len(ctrls), bytes_of(belief))
        checks.check_finite("ctrls", ctrls := checks.as_floats("ctrls", ctrls))
        return ctrls, self._measurement(measurements, ctrls.shape[:1])

    def _step(self, belief: Belief, ctrl: Array, y: Array) -> Belief:
        return self._observe(self._predict(belief, ctrl), y)

    def _observe(self, belief: Belief, y: Array) -> Belief:
        return self._update(*self._align_turns(belief, y)[:2])

    def _align_turns(self, belief: Belief, y: Array) -> tuple[Belief, Array, Array]:
        """Remove the whole turns between the belief's angles and those of the measurement.

        Returns both, and the tangent vector by which the belief's mean moved.
        """
        if not self._model.has_angles:
            return belief, y, jnp.zeros(self._model.size)
        correction = turns.resolve(
            self._model,
            *jax.lax.stop_gradient((belief, y)),
            self._measurement_covariance.diagonal(),
        )
        belief = dataclasses.replace(
            self._with_turns(belief, correction), _angle_readings=correction.readings
        )
        return belief, y + correction.wraps, correction.change

    def _with_turns(self, belief: Belief, correction: TurnCorrection) -> Belief:
        point = self._model.move(belief.point, correction.change)
        return dataclasses.replace(belief, state=point.state)

    def _run(self, belief: Belief, ctrls: Array, ys: Array) -> Belief:
        def step(belief: Belief, inputs: Any) -> tuple[Belief, Belief]:
            belief = self._step(belief, *inputs)
            return belief, belief

        return jax.lax.scan(step, belief, (ctrls, ys))[1]

    def _corrected(
        self, belief: Belief, correction: Array, covariance: Array, **fields: Any
    ) -> Belief:
        """The belief with a tangent vector added to its mean, and its parameters kept in bounds."""
        state, parameters = self._model.move(belief.point, correction)
        parameters = self._model.bounded(parameters)
        return dataclasses.replace(
            belief, state=state, parameters=parameters, covariance=covariance, **fields
        )

    def _with_flags(self, belief: Belief, flags: Array) -> Belief:
        """The belief with the flags of the states that it came from, and NaN if one overflowed."""
        if not self._model.can_overflow:
            return belief
        state = dataclasses.replace(belief.state, flags=belief.state.flags | flags)
        factor = jnp.where(overflow.has_overflowed(self._model.s, state), jnp.nan, 1.0)
        state = dataclasses.replace(state, qpos=factor * state.qpos, qvel=factor * state.qvel)
        rest = {k: factor * getattr(belief, k) for k in ("parameters", "covariance", "innovation")}
        return dataclasses.replace(belief, state=state, **rest)

    def _with_memory(self, belief: Belief) -> Belief:
        """The first belief, with whatever else this kind of filter carries between steps."""
        return belief

    def _predict(self, belief: Belief, ctrl: Array) -> Belief:
        raise NotImplementedError

    def _update(self, belief: Belief, y: Array) -> Belief:
        raise NotImplementedError


def model_and_noise(estimator: Filter) -> tuple[StateSpaceModel, dict[str, np.ndarray]]:
    """The latter has the standard deviations `noise` and `process_noise`, one for each entry."""
    return estimator._model, {
        "noise": np.sqrt(estimator._measurement_covariance.diagonal()),
        "process_noise": np.sqrt(estimator._process_covariance.diagonal() / estimator.dt),
    }


def with_values(estimator: Filter, sys: System, noise: Array, process_noise: Array) -> Filter:
    """A copy with other values for those, and a system of the same structure. All may be traced."""
    changed = copy.copy(estimator)
    changed._model = copy.copy(estimator._model)
    changed._model.sys = sys
    covariances: Any = jnp.diag(noise**2), jnp.diag(process_noise**2 * estimator.dt)
    changed._measurement_covariance, changed._process_covariance = covariances
    return changed
