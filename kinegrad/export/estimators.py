"""An `EKF` as C functions, around the one belief that an instance holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.libraries.interface import CFunction, Channel, ErrorCode, LibraryInterface
from kinegrad.control.mpc.closed_loop import receding_horizon
from kinegrad.control.mpc.closed_loop.health import Health
from kinegrad.control.mpc.closed_loop.tuning import NON_NEGATIVE, POSITIVE, Tunable
from kinegrad.dynamics.model.state import Flag
from kinegrad.estimators.filtering.base import Filter, model_and_noise, with_values
from kinegrad.estimators.filtering.beliefs import Belief
from kinegrad.export import c_state
from kinegrad.export.named_values import ValueVector
from kinegrad.export.precision import as_doubles, in_present_precision
from kinegrad.numerics.arrays import cat, pick

_LEVELS = {"noise": POSITIVE, "process_noise": NON_NEGATIVE, "start_std": NON_NEGATIVE}  # sorted
_RESULTS = ("parameters", "covariance", "innovation")


def _flag(bits: int, condition: Any) -> Array:
    return jnp.where(condition, jnp.int32(bits), jnp.int32(0))


def _is_sound(belief: Belief) -> Array:
    state = belief.state
    is_finite = jnp.isfinite(cat(belief.parameters, belief.covariance.ravel())).all()
    return is_finite & receding_horizon.is_valid(state) & (state.flags & Flag.DIVERGED.value == 0)


class FilterFunctions:
    def __init__(self, estimator: Filter) -> None:
        self._estimator, (self.model, levels) = estimator, model_and_noise(estimator)
        self._first = jax.tree.map(np.asarray, estimator.start())
        levels["start_std"] = np.sqrt(self._first.covariance.diagonal())
        tunables = {name: Tunable((k,), _LEVELS[name], True) for k, name in enumerate(_LEVELS)}
        tracked = self.model.space.field_names
        self.values = ValueVector(self.model.sys, levels, tunables, fixed=tracked)

    def interface(self) -> LibraryInterface:
        belief, values = Channel(self._first), Channel(self.values.initial, is_episodic=False)
        clock = Channel(np.zeros(()))  # in float64, since a belief's float32 time drifts and stops
        s, outputs = self.model.s, self.model.outputs
        started, predicted, updated = map(
            in_present_precision, (self._start, self._predict, self._update)
        )

        def start(old: Belief, time: Array, values: Array, vector: Array) -> tuple[Any, ...]:
            new, code = started(old, values, vector)
            return new, jnp.where(code == 0, vector[0], time), code

        def predict(old: Belief, time: Array, values: Array, ctrl: Array) -> tuple[Any, ...]:
            new, bits = predicted(old, values, ctrl)
            stays = bits & Health.SOLVE_FAILED.value != 0
            return new, jnp.where(stays, time, time + self._estimator.dt), bits

        def update(old: Belief, time: Array, values: Array, y: Array) -> tuple[Any, ...]:
            new, bits = updated(old, values, y)
            return new, time, bits

        def step(old: Belief, time: Array, values: Array, ctrl: Array, y: Array) -> tuple[Any, ...]:
            prior, time, first = predict(old, time, values, ctrl)
            new, second = updated(prior, values, y)
            return new, time, first | second

        def estimate(belief: Belief, time: Array) -> tuple[Any, ...]:
            return as_doubles(c_state.packed(belief.state)).at[0].set(time), jnp.int32(0)

        def function(body: Callable[..., Any], *inputs: int) -> CFunction:
            return CFunction(body, inputs, [belief, clock], [values])

        functions = {
            "start": function(start, c_state.size(s)),
            "predict": function(predict, s.nu),
            "update": function(update, outputs),
            "step": function(step, s.nu, outputs),
            "estimate": CFunction(estimate, keeps=[belief, clock], updates=False),
        }
        sizes = {name: n for name in _RESULTS if (n := getattr(self._first, name).size)}

        def results(belief: Belief) -> Array:
            return cat(*(jnp.ravel(getattr(belief, name)) for name in sizes))

        return LibraryInterface(functions, self.values.for_c([values], sizes, belief, results))

    def _start(self, old: Belief, values: Array, vector: Array) -> tuple[Belief, Array]:
        sys, eq_active, levels = self.values.open(values)
        state, covariance = (
            c_state.unpacked(sys, vector, eq_active),
            jnp.diag(levels["start_std"] ** 2),
        )
        new = dataclasses.replace(self._first, state=state, covariance=covariance)
        is_valid = jnp.isfinite(vector).all()
        return pick(is_valid, new, old), _flag(ErrorCode.INVALID_VALUE, ~is_valid)

    def _advanced(
        self, old: Belief, values: Array, change: Callable[[Filter, Belief], Belief]
    ) -> tuple[Belief, Array]:
        """Where Python would raise or give NaN, the old belief stays."""
        sys, eq_active, levels = self.values.open(values)
        estimator = with_values(self._estimator, sys, levels["noise"], levels["process_noise"])
        state = dataclasses.replace(old.state, eq_active=eq_active > 0)
        new = change(estimator, dataclasses.replace(old, state=state))
        return pick(_is_sound(new), new, old), _flag(Health.SOLVE_FAILED, ~_is_sound(new))

    def _predict(self, old: Belief, values: Array, ctrl: Array) -> tuple[Belief, Array]:
        is_valid = jnp.isfinite(ctrl).all()
        ctrl = jnp.where(is_valid, ctrl, old.state.ctrl)
        new, bits = self._advanced(old, values, lambda f, belief: f.predict(belief, ctrl))
        return new, bits | _flag(Health.BAD_MEASUREMENT, ~is_valid)

    def _update(self, old: Belief, values: Array, y: Array) -> tuple[Belief, Array]:
        new, bits = self._advanced(old, values, lambda f, belief: f.update(belief, y))
        return new, bits | _flag(Health.BAD_MEASUREMENT, ~jnp.isfinite(y).any())
