"""Domain randomisation: draw parameters of the system anew for each episode.

Only the fields that are drawn differ between environments. The others stay shared by a batch.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad import checks
from kinegrad.dynamics.model.enums import BiasType, GainType
from kinegrad.dynamics.model.parameters import FIELDS
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError

Randomize = Mapping[str, Any] | Callable[[System, Array], Any] | None


def _sample_field(sys: System, name: str, rule: Any, key: Array) -> Any:
    """rule: a function of (key, value), or the range of a uniform factor on each row."""
    if name not in FIELDS:
        raise checks.unknown_name("field to randomize", name, FIELDS)
    value = jnp.asarray(getattr(sys, name), float)
    if callable(rule):
        return rule(key, value)
    factors = checks.as_array(f"randomize['{name}']", rule)
    if factors.shape != (2,) or not 0 <= factors[0] <= factors[1] < float("inf"):
        raise ArgumentError(
            f"randomize['{name}'] must be a lowest and a highest factor, such as (0.8, 1.2), or a "
            f"function of (key, value), not {rule!r:.60}."
        )
    one_per_row = value.shape[:1] + (1,) * (value.ndim - 1)
    return value * jax.random.uniform(key, one_per_row, value.dtype, *factors)


def _sample_system(sys: System, rules: Randomize, key: Array) -> System:
    if rules is None:
        return sys
    if isinstance(rules, Mapping):
        keys = jax.random.split(key, len(rules))
        result: Any = {
            n: _sample_field(sys, n, rules[n], k) for n, k in zip(rules, keys, strict=True)
        }
    elif callable(rules) and checks.accepts(rules, 2):
        result = rules(sys, key)
    else:
        raise ArgumentError("randomize must be a dictionary by field, or a function of (sys, key).")
    if isinstance(result, Mapping):
        return sys.replace(**result) if result else sys
    checks.check_type("The result of randomize", result, System, "sys.replace(...)")
    sampled: System = result
    return sampled


def sample_parameters(sys: System, rules: Randomize, key: Array) -> dict[str, Array]:
    """One episode's values of the fields that the rules change, and of those derived from them."""
    sampled = _sample_system(sys, rules, key)
    changed = (name for name in FIELDS if getattr(sampled, name) is not getattr(sys, name))
    has_muscles = (
        GainType.MUSCLE in sys.actuator_gaintype or BiasType.MUSCLE in sys.actuator_biastype
    )
    read = (name for name in changed if has_muscles or name != "actuator_acc0")
    return {name: jnp.asarray(getattr(sampled, name), float) for name in read}


def unpinned(sys: System, rules: Randomize) -> System:
    """`sys`, with a structure that no longer pins to zero any parameter that a draw may change."""
    if rules is None:
        return sys
    shapes = jax.eval_shape(lambda key: _sample_system(sys, rules, key), jax.random.key(0))
    return dataclasses.replace(sys, structure=shapes.structure)
