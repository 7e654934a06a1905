"""The array-level intermediate representation: a jaxpr, in one form for all versions of JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from kinegrad.compiler.hashing import content_hash
from kinegrad.compiler.memo import memo

UNREAD = "kinegrad.unread"  # the checkpoint name that marks an undefined value
RESIDENT = "kinegrad.resident"  # and the one that marks an array to be kept in memory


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
    """A list of equations. Variables are numbers, and `constants` gives the values of some."""

    inputs: tuple[int, ...]
    constants: dict[int, Any]
    equations: tuple[Equation, ...]
    outputs: tuple[int, ...]

    @memo
    def digest(self) -> str:
        """A hash of everything that the compiler reads."""
        return content_hash(self.inputs, self.constants, self.equations, self.outputs)

    @memo
    def dependencies(self) -> tuple[int, ...]:
        """Dependence analysis: for each output, a bit mask of the inputs that it may depend on.

        This covers its derivatives as well as its value.
        """
        masks = {var: 1 << k for k, var in enumerate(self.inputs)}
        for eqn in self.equations:
            output_masks = _propagate(eqn, [masks.get(var, 0) for var in eqn.inputs])
            masks.update(zip(eqn.outputs, output_masks, strict=True))
        return tuple(masks.get(var, 0) for var in self.outputs)


def _compose(dependencies: Sequence[int], masks: Sequence[int]) -> list[int]:
    """Compose: for each output of a body, the union of the masks of the inputs it depends on."""
    nonzero = [(k, mask) for k, mask in enumerate(masks) if mask]
    return [
        reduce(or_, (mask for k, mask in nonzero if inputs >> k & 1), 0) for inputs in dependencies
    ]


def _propagate_scan(params: dict[str, Any], masks: list[int]) -> list[int]:
    """Iterate the masks of the carried values to a fixed point."""
    carried = slice(params["num_consts"], params["num_consts"] + params["num_carry"])
    while True:
        output_masks = _compose(params["body"].dependencies, masks)
        joined = list(map(or_, masks[carried], output_masks))
        if joined == masks[carried]:
            return joined + output_masks[len(joined) :]
        masks[carried] = joined


def _propagate_cond(params: dict[str, Any], masks: list[int]) -> list[int]:
    branches = (_compose(branch.dependencies, masks[1:]) for branch in params["branches"])
    return [reduce(or_, column, masks[0]) for column in zip(*branches, strict=True)]


_PROPAGATORS: dict[str, Callable[[dict[str, Any], list[int]], list[int]]] = {
    "call": lambda params, masks: _compose(params["body"].dependencies, masks),
    "kernel": lambda params, masks: _compose(params["row"].dependencies, masks),
    "scan": _propagate_scan,
    "cond": _propagate_cond,
}


def _propagate(eqn: Equation, masks: list[int]) -> list[int]:
    if eqn.name in _PROPAGATORS:
        return _PROPAGATORS[eqn.name](eqn.params, masks)
    return [reduce(or_, masks, 0)] * len(eqn.outputs)
