"""Translate a jaxpr to a `Program`, with dead code removed and parameters normalised."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from kinegrad.compiler.frontend.jaxprs import (
    CUSTOM_DERIVATIVE_CALLS,
    Jaxpr,
    body_and_constants,
    is_jaxpr,
    is_literal,
    scan_layout,
)
from kinegrad.compiler.frontend.program import ArrayType, Equation, Program

CALLS = {"jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"}
_programs: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()
_array_type = functools.lru_cache(1024)(ArrayType)


def to_program(jaxpr: Jaxpr) -> Program:
    """Translate a jaxpr, leaving out equations whose results nothing reads."""
    if jaxpr not in _programs:
        _programs[jaxpr] = _translate(jaxpr)
    return _programs[jaxpr]


def _translate(closed: Any) -> Program:
    jaxpr, consts = body_and_constants(closed)
    numbers: dict[Any, int] = {}
    constants: dict[int, Any] = {}
    values = dict(zip(jaxpr.constvars, consts, strict=True))

    def number(atom: Any) -> int:
        literal = is_literal(atom)
        if not literal and (known := numbers.get(atom)) is not None:
            return known
        n = numbers[object() if literal else atom] = len(numbers)
        if literal or atom in values:
            value, dtype = atom.val if literal else values[atom], atom.aval.dtype
            is_key = not isinstance(dtype, np.dtype)
            # A copy, or an edit in place would store new values in the cache under the old digest.
            constants[n] = value if is_key else np.asarray(value, dtype).copy()
        return n

    inputs = tuple(map(number, jaxpr.invars))
    equations = tuple(
        Equation(
            *_normalise(eqn),
            tuple(map(number, eqn.invars)),
            tuple(map(number, eqn.outvars)),
            _types(eqn.invars),
            _types(eqn.outvars),
        )
        for eqn in _live_equations(jaxpr)
    )
    return Program(inputs, constants, equations, tuple(map(number, jaxpr.outvars)))


def _types(atoms: Sequence[Any]) -> tuple[ArrayType, ...]:
    avals = [atom.aval for atom in atoms]
    return tuple([_array_type(getattr(a, "shape", ()), getattr(a, "dtype", None)) for a in avals])


def _live_equations(jaxpr: Any) -> list[Any]:
    live, live_eqns = {id(var) for var in jaxpr.outvars}, []
    for eqn in reversed(jaxpr.eqns):
        if not live.isdisjoint(map(id, eqn.outvars)):
            live.update(map(id, eqn.invars))
            live_eqns.append(eqn)
    return live_eqns[::-1]


def _normalise(eqn: Any) -> tuple[str, dict[str, Any]]:
    name, p = eqn.primitive.name, eqn.params
    if name in CALLS or name in CUSTOM_DERIVATIVE_CALLS:
        body = to_program(p["jaxpr"] if "jaxpr" in p else p["call_jaxpr"])
        if name in CALLS:
            return "call", {"body": body}
        return "custom_call", {"body": body, "operands": range(len(eqn.invars))}
    if name == "custom_linear_solve":
        sizes = p["const_lengths"]
        first = sizes.matvec + sizes.vecmat
        operands = [*range(first, first + sizes.solve), *range(sum(sizes), len(eqn.invars))]
        return "custom_call", {"body": to_program(p["jaxprs"].solve), "operands": operands}
    if name == "scan":
        consts, carry = scan_layout(eqn)
        layout = {"num_consts": consts, "num_carry": carry, "body": to_program(p["jaxpr"])}
        return name, {"length": p["length"], "reverse": p["reverse"], **layout}
    return name, {k: _normalise_param(v) for k, v in p.items() if "sharding" not in k}


def _normalise_param(value: Any) -> Any:
    if is_jaxpr(value):
        return to_program(value)
    return tuple(map(_normalise_param, value)) if type(value) is tuple else value
