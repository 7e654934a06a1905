"""The compiler's own form of a jaxpr, which is the same for every version of JAX."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from kinegrad.compiler.memo import memo

UNREAD = "kinegrad.unread"  # the checkpoint name that marks a value that nothing will look at


class NotCompilableError(Exception):
    """The function has no native form. The message says why; XLA runs it instead."""


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


class Equation(NamedTuple):
    """One primitive applied to numbered variables."""

    name: str
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    in_types: tuple[ArrayType, ...]
    out_types: tuple[ArrayType, ...]


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[int, ...]
    constants: dict[int, Any]
    equations: tuple[Equation, ...]
    outputs: tuple[int, ...]

    @memo
    def digest(self) -> str:
        """A hash of everything that the compiler reads."""
        parts = (self.inputs, self.constants, self.equations, self.outputs)
        return hashlib.sha256(_describe(parts).encode()).hexdigest()

    @memo
    def sources(self) -> tuple[int, ...]:
        """For each output, a bit mask of the inputs that its value or derivative may read."""
        masks = {var: 1 << k for k, var in enumerate(self.inputs)}
        for eqn in self.equations:
            reached = _propagate(eqn, [masks.get(var, 0) for var in eqn.inputs])
            masks.update(zip(eqn.outputs, reached, strict=True))
        return tuple(masks.get(var, 0) for var in self.outputs)


def _describe(x: Any) -> str:
    if hasattr(x, "digest"):
        return str(x.digest)
    if isinstance(x, dict):
        return _describe(list(x.items()))
    if isinstance(x, tuple | list):
        return "(" + ",".join(map(_describe, x)) + ")"
    if isinstance(x, np.ndarray):
        return f"{x.dtype}{x.shape}{hashlib.sha256(x.tobytes()).hexdigest()}"
    return repr(x)


def _through(sources: Sequence[int], masks: Sequence[int]) -> list[int]:
    live = [(k, mask) for k, mask in enumerate(masks) if mask]
    return [reduce(or_, (mask for k, mask in live if own >> k & 1), 0) for own in sources]


def _propagate_scan(params: dict[str, Any], masks: list[int]) -> list[int]:
    carried = slice(params["num_consts"], params["num_consts"] + params["num_carry"])
    while True:
        reached = _through(params["body"].sources, masks)
        grown = list(map(or_, masks[carried], reached))
        if grown == masks[carried]:
            return grown + reached[len(grown) :]
        masks[carried] = grown


def _propagate_cond(params: dict[str, Any], masks: list[int]) -> list[int]:
    branches = (_through(branch.sources, masks[1:]) for branch in params["branches"])
    return [reduce(or_, column, masks[0]) for column in zip(*branches, strict=True)]


_PROPAGATORS: dict[str, Callable[[dict[str, Any], list[int]], list[int]]] = {
    "call": lambda params, masks: _through(params["body"].sources, masks),
    "kernel": lambda params, masks: _through(params["row"].sources, masks),
    "scan": _propagate_scan,
    "cond": _propagate_cond,
}


def _propagate(eqn: Equation, masks: list[int]) -> list[int]:
    if eqn.name in _PROPAGATORS:
        return _PROPAGATORS[eqn.name](eqn.params, masks)
    return [reduce(or_, masks, 0)] * len(eqn.outputs)
