"""A system's parameters and other arrays as one vector, whose parts C sets and reads by name."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.libraries.interface import CFunction, Channel, ErrorCode, NamedValues
from kinegrad.control.mpc.closed_loop.tuning import DIRECTION, FINITE, NON_NEGATIVE, Domain, Tunable
from kinegrad.dynamics import constants
from kinegrad.dynamics.model.parameters import FIELDS, pinned_model
from kinegrad.dynamics.system import NON_NEGATIVE_FIELDS, REPLACEABLE, System
from kinegrad.export.precision import as_doubles, in_present_precision

_RANGE = Domain("a range in each row", lambda x: x[:, 0] <= x[:, 1])


def _domain_of(field: str) -> Domain:
    """The checks of `System.replace`."""
    if field.endswith("range"):
        return _RANGE
    if field.endswith(("axis", "quat")):
        return DIRECTION
    return NON_NEGATIVE if field in NON_NEGATIVE_FIELDS else FINITE


class ValueVector:
    """The leaves of `sys`, then `eq_active`, then those of the pytree `rest`.

    tunables: with their places among the leaves of `rest`. fixed: fields of `sys` to leave out.
    """

    def __init__(
        self, sys: System, rest: Any, tunables: Mapping[str, Tunable], fixed: Collection[str] = ()
    ) -> None:
        self._structure = s = sys.structure
        leaves, self._tree = jax.tree.flatten(rest)
        leaves = [*(getattr(sys, name) for name in FIELDS), s.eq_active0.astype(float), *leaves]
        self._leaves = [np.asarray(jnp.asarray(x)) for x in leaves]
        self._starts = np.cumsum([0, *(x.size for x in self._leaves)])
        self.initial = np.concatenate([x.ravel() for x in self._leaves], dtype=sys.qpos0.dtype)
        switch = Domain("0 or 1", lambda x: (x == 0) | (x == 1) & ~s.must_stay_inactive)
        named = {
            name: x._replace(places=tuple(len(FIELDS) + 1 + k for k in x.places))
            for name, x in tunables.items()
        }
        named["eq_active"] = Tunable((len(FIELDS),), switch)
        for name in (name for name in REPLACEABLE if name not in fixed):
            named[name] = Tunable((FIELDS.index(name),), _domain_of(name))
        self._named = {k: x for k, x in named.items() if self._leaves[x.places[0]].size}

    def _split(self, vector: Array) -> list[Array]:
        parts = zip(
            jax.lax.split(vector, [x.size for x in self._leaves]), self._leaves, strict=True
        )
        return [x.reshape(like.shape) for x, like in parts]

    def open(self, vector: Array) -> tuple[System, Array, Any]:
        """The system, `eq_active` and the rest."""
        parts = zip(self._split(vector), self._leaves, strict=True)
        leaves, count = [x.astype(like.dtype) for x, like in parts], len(FIELDS)
        rest = jax.tree.unflatten(self._tree, leaves[count + 1 :])
        return System(self._structure, *leaves[:count]), leaves[count], rest

    def for_c(
        self,
        channels: Sequence[Channel],
        results: Mapping[str, int] | None = None,
        source: Channel | None = None,
        read: Callable[[Any], Array] | None = None,
    ) -> NamedValues:
        """channels: each holds the vector, for one reader.

        results: the sizes of more values, which `get` takes end to end from `read(source's value)`.
        """
        sizes = {name: self._leaves[x.places[0]].size for name, x in self._named.items()}
        starts = [self._starts[x.places[0]] for x in self._named.values()]
        starts += [*np.cumsum([len(self.initial), *(results or {}).values()])[:-1]]
        sizes |= results or {}
        longest, assign = max(sizes.values()), in_present_precision(self._assigned)

        def assign_to_all(*args: Any) -> tuple[Any, ...]:
            vector, code = assign(args[0], args[-2].astype(jnp.int32), args[-1])
            return *[vector] * len(channels), code

        def fetch(vector: Array, *args: Any) -> tuple[Any, ...]:
            more = [as_doubles(in_present_precision(read)(args[0]))] if read else []
            whole = jnp.concatenate([as_doubles(vector), *more, jnp.zeros(longest)])
            start = jnp.asarray(starts, jnp.int32)[args[-1][0].astype(jnp.int32)]
            return jax.lax.dynamic_slice_in_dim(whole, start, longest), jnp.int32(0)

        read_from = [channels[0], *[source] * (source is not None)]
        return NamedValues(
            sizes,
            frozenset(name for name, x in self._named.items() if x.is_weight),
            CFunction(assign_to_all, (2, longest), channels),
            CFunction(fetch, (2,), [*filter(None, read_from)], updates=False),
        )

    def _assigned(self, vector: Array, request: Array, values: Array) -> tuple[Array, Array]:
        """The new vector and 0, or else the old one and an `ErrorCode`."""
        (index, count), names = request, [*self._named]
        owner, position = np.full((2, len(vector)), -1, np.int32)
        for k, tunable in enumerate(self._named.values()):
            for place in tunable.places:
                part = slice(*self._starts[place : place + 2])
                owner[part], position[part] = k, np.arange(self._leaves[place].size)
        given = jnp.where(count == 1, values[0], values[np.maximum(position, 0)])
        new = jnp.where(owner == index, given, vector)

        parts, sources = self._split(new), constants.sources(self._structure)
        verdicts = [jnp.all(x.domain.holds(parts[x.places[0]])) for x in self._named.values()]
        is_valid = jnp.any(jnp.stack(verdicts) & (np.arange(len(names)) == index))
        new, keeps_pins = jax.lax.cond(
            jnp.any(np.flatnonzero([name in FIELDS for name in names]) == index),
            functools.partial(
                self._refreshed, jnp.any(np.flatnonzero(np.isin(names, sources)) == index)
            ),
            lambda x: (x, jnp.array(True)),
            new,
        )
        is_fixed = (index >= len(names)) | is_valid & ~keeps_pins
        adds_nan = jnp.any(jnp.isnan(new) & ~jnp.isnan(vector))  # a user's own arrays may hold some
        code = jnp.where(is_valid & ~adds_nan, 0, ErrorCode.INVALID_VALUE.value)
        code = jnp.where(is_fixed, ErrorCode.FIXED_AT_EXPORT.value, code).astype(jnp.int32)
        return jnp.where(code == 0, new, vector), code

    def _refreshed(self, derives: Array, vector: Array) -> tuple[Array, Array]:
        """With the fields that follow from others, and whether the pins still hold."""
        sys = self.open(vector)[0]
        sys = dataclasses.replace(sys, **constants.derive_constants(sys))
        fields = [jnp.ravel(getattr(sys, name)) for name in FIELDS]
        refreshed = jnp.concatenate([*fields, vector[self._starts[len(FIELDS)] :]])
        return jnp.where(derives, refreshed, vector), pinned_model(sys).pins_intact
