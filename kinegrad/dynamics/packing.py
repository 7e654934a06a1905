"""A system's parameters as one argument. XLA spends about as long on each argument as on a step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from kinegrad.dynamics.model.parameters import FIELDS, Parameters, check_precision
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.system import System
from kinegrad.numerics.jax_shims import is_tracer, outside_any_trace
from kinegrad.numerics.packing import Bundle, bundle


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _PackedParameters(Bundle[list[Array]]):
    """The values of `FIELDS`. It stands in for `Parameters` in a kernel, where slicing is free."""

    structure: Structure = field(metadata={"static": True})

    def __getattr__(self, name: str) -> Any:
        if name not in FIELDS:
            raise AttributeError(name)
        return self.leaf(FIELDS.index(name))


def packed(sys: Parameters) -> Any:
    """What to pass to a kernel for `sys`. It is made once, and cached on `sys`.

    A traced system is passed as it is, so that a field that is held fixed gets no tangent.
    """
    key = "_packed64" if jax.config.read("jax_enable_x64") else "_packed32"
    if key not in vars(sys):
        check_precision(sys)
        leaves, result = [getattr(sys, name) for name in FIELDS], None
        if not any(map(is_tracer, leaves)):
            with outside_any_trace():
                values = bundle(leaves, max_size=None)
            result = _PackedParameters(values.layout, values.buffers, sys.structure)
        vars(sys)[key] = result
    return vars(sys)[key] or sys


@jax.jit  # which keeps its trace
def _open(sys: _PackedParameters) -> list[Array]:
    return sys.open()


def unpacked(sys: Any) -> System:
    """The inverse of `packed`, for use inside `jit`."""
    return System(sys.structure, *_open(sys)) if isinstance(sys, _PackedParameters) else sys
