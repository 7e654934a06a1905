"""Scalarisation: lower a program on arrays to a graph of scalar operations, by a table of rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.program import Program
from kinegrad.compiler.ir import arrays
from kinegrad.compiler.ir.arrays import Array
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.rules.branch_fusion import fuse_branches

# A rule takes the graph, the equation and its arguments, and returns an array or a list of them.
Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    """Register the decorated function as the rule for the primitives with these names."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def scalarize(g: GraphBuilder, program: Program, args: Sequence[Array]) -> list[Array]:
    """Add the operations of `program` to the graph, and return its results."""
    values = {var: arrays.constant(g, x) for var, x in program.constants.items()}
    values.update(zip(program.inputs, args, strict=True))
    for eqn in fuse_branches(program).equations:
        if eqn.name not in RULES:
            raise NotCompilableError(f"there is no rule for the primitive '{eqn.name}'")
        if 0 not in eqn.out_types[0].shape or any(0 not in t.shape for t in eqn.out_types):
            result = RULES[eqn.name](g, eqn, *map(values.__getitem__, eqn.inputs))
        else:
            result = [arrays.empty(t.shape) for t in eqn.out_types]
        results = result if isinstance(result, list) else [result]
        for var, x, declared in zip(eqn.outputs, results, eqn.out_types, strict=True):
            values[var] = x if isinstance(x, arrays.LazyArray) else np.asarray(x)
            assert values[var].shape == declared.shape, f"{eqn.name} gave the wrong shape"
    return [values[var] for var in program.outputs]
