"""If-conversion (Allen et al. 1983), which prepares a row function for `vmap` on XLA.

A branch on which rows may disagree becomes all of its sides, and a select. `vmap` would do that
too, but it would first copy every operand for each row, even a mesh's tables. It would also run the
loops of a side to their end in the rows that do not take it. Here those rows are masked.

Derivatives are taken before this, so the NaN of a side that is not taken never reaches them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from kinegrad.compiler.frontend.jaxprs import (
    CUSTOM_DERIVATIVE_CALLS,
    Jaxpr,
    bind_equation,
    body_and_constants,
    is_literal,
    scan_layout,
)
from kinegrad.compiler.frontend.translation import CALLS

Mask = jax.Array | None  # whether this row's results will be used, or None if all rows' will be


def if_converted(jaxpr: Jaxpr, varying: Sequence[bool]) -> Callable[..., list[Any]]:
    """The function of `jaxpr`, for a batch whose rows differ in the `varying` arguments."""
    return lambda *args: _evaluate(jaxpr, args, varying, None)


def _evaluate(
    jaxpr: Jaxpr, args: Sequence[Any], varying: Sequence[bool], active: Mask
) -> list[Any]:
    body, consts = body_and_constants(jaxpr)
    values = dict(zip([*body.constvars, *body.invars], [*consts, *args], strict=True))
    varies = {var for var, flag in zip(body.invars, varying, strict=True) if flag}

    def read(atom: Any) -> Any:
        return atom.val if is_literal(atom) else values[atom]

    for eqn in body.eqns:
        operands = [*map(read, eqn.invars)]
        flags = [not is_literal(atom) and atom in varies for atom in eqn.invars]
        rule = _RULES.get(eqn.primitive.name)
        if rule and (any(flags) or active is not None) and _may_branch(eqn):
            results = rule(eqn, operands, flags, active)
        else:
            results = bind_equation(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
        varies.update(eqn.outvars if any(flags) else ())
    return [*map(read, body.outvars)]


def _may_branch(eqn: Any) -> bool:
    inner = (each for body in core.jaxprs_in_params(eqn.params) for each in body.eqns)
    return eqn.primitive.name in ("cond", "while", "kernel") or any(map(_may_branch, inner))


def _narrowed(active: Mask, condition: jax.Array) -> jax.Array:
    return condition if active is None else active & condition


def _call(eqn: Any, args: list[Any], varying: list[bool], active: Mask) -> list[Any]:
    body = eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]
    return _evaluate(body, args, varying, active)


def _kernel(eqn: Any, args: list[Any], varying: list[bool], active: Mask) -> list[Any]:
    """A nested kernel converts itself when it is lowered, but must be inlined to be masked."""
    if active is None or eqn.params["grid"]:
        return bind_equation(eqn, args)
    return _evaluate(eqn.params["row"].jaxpr, args, varying, active)


def _cond(eqn: Any, args: list[Any], varying: list[bool], active: Mask) -> list[Any]:
    if eqn.params.get("branches_platforms"):
        return bind_equation(eqn, args)
    index, *operands = args
    sides = [functools.partial(_evaluate, x, operands, varying[1:]) for x in eqn.params["branches"]]
    if not varying[0]:
        return list(lax.switch(index, [functools.partial(side, active) for side in sides]))
    results = [side(_narrowed(active, index == k)) for k, side in enumerate(sides)]
    return [
        cases[0] if var.aval.dtype == jax.dtypes.float0 else lax.select_n(index, *cases)
        for var, *cases in zip(eqn.outvars, *results, strict=True)
    ]


def _while(eqn: Any, args: list[Any], varying: list[bool], active: Mask) -> list[Any]:
    p = eqn.params
    if p["cond_jaxpr"].out_avals[0].shape:  # an inner `vmap` has given it a predicate for each row
        return bind_equation(eqn, args)
    first_const, first_carried = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
    carried = [any(varying)] * (len(args) - first_carried)

    def goes_on(values: list[Any], active: Mask) -> jax.Array:
        flags = varying[:first_const] + carried
        (condition,) = _evaluate(p["cond_jaxpr"], args[:first_const] + values, flags, active)
        return _narrowed(active, condition)

    def iterate(carry: Any) -> Any:
        (active, values), consts = carry, slice(first_const, first_carried)
        values = _evaluate(
            p["body_jaxpr"], args[consts] + values, varying[consts] + carried, active
        )
        return goes_on(values, active), values

    start = goes_on(args[first_carried:], active), args[first_carried:]
    return lax.while_loop(lambda carry: carry[0], iterate, start)[1]


def _scan(eqn: Any, args: list[Any], varying: list[bool], active: Mask) -> list[Any]:
    p, (consts, carried) = eqn.params, scan_layout(eqn)
    first_row = consts + carried
    flags = varying[:consts] + [any(varying)] * carried + varying[first_row:]

    def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _evaluate(p["jaxpr"], args[:consts] + carry + rows, flags, active)
        return results[:carried], results[carried:]

    final, stacked = lax.scan(
        step, args[consts:first_row], args[first_row:], p["length"], p["reverse"], p["unroll"]
    )
    return final + stacked


_RULES = {
    **dict.fromkeys((*CALLS, *CUSTOM_DERIVATIVE_CALLS), _call),
    **{"kernel": _kernel, "cond": _cond, "while": _while, "scan": _scan},
}
