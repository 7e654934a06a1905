"""Two rewrites that keep a skipped branch cheap in reverse mode.

JAX transposes a `cond` into two: one gives residuals, or zeros if it is skipped, and the other
reads them. In a loop, it then adds the second one's results, or zeros, to carried sums.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Sequence

from kinegrad.compiler.algebra import Algebra
from kinegrad.compiler.program import Equation, Program


@functools.lru_cache(256)
def fused(program: Program) -> Program:
    """Move each `cond` that feeds only one other, on the same test, inside that other."""
    if sum(eqn.name == "cond" for eqn in program.equations) < 2:
        return program
    equations: dict[int, Equation] = dict(enumerate(program.equations))
    readers: dict[int, set[int | None]] = defaultdict(set, {v: {None} for v in program.outputs})
    for k, eqn in reversed([*equations.items()]):
        users = set().union(*(readers[var] for var in eqn.outputs))
        user = users.pop() if len(users) == 1 else None
        if user is not None and _same_test(eqn, equations[user]):
            equations[user], k = _in_sequence(equations.pop(k), equations[user]), user
        for var in eqn.inputs:
            readers[var].add(k)
    return dataclasses.replace(program, equations=tuple(equations.values()))


def _same_test(first: Equation, second: Equation) -> bool:
    if not first.name == second.name == "cond" or first.inputs[0] != second.inputs[0]:
        return False
    return len(first.params["branches"]) == len(second.params["branches"])


def _in_sequence(first: Equation, second: Equation) -> Equation:
    types = {
        var: kind
        for eqn in (first, second)
        for var, kind in zip(eqn.inputs[1:], eqn.in_types[1:], strict=True)
        if var not in first.outputs
    }

    def call(eqn: Equation, k: int) -> Equation:
        body = {"body": eqn.params["branches"][k]}
        return eqn._replace(
            name="call", params=body, inputs=eqn.inputs[1:], in_types=eqn.in_types[1:]
        )

    branches = tuple(
        Program(tuple(types), {}, (call(first, k), call(second, k)), second.outputs)
        for k in range(len(first.params["branches"]))
    )
    return second._replace(
        params={"branches": branches},
        inputs=(second.inputs[0], *types),
        in_types=(second.in_types[0], *types.values()),
    )


def add_inside(g: Algebra, carries: Sequence[int], following: Sequence[int]) -> list[int]:
    """Turn `carry + choice(x, 0)` into `choice(carry + x, carry)`, which can be written in place.

    All of a branch's results must move, or the old branch and the new would share its work.
    """
    terms: dict[int, dict[int, int]] = defaultdict(dict)
    for k, (carry, i) in enumerate(zip(carries, following, strict=True)):
        if g.op[i] == "add" and carry in g.args[i]:
            term = sum(g.args[i]) - carry
            if g.op[term] == "choice" and any(g.value.get(x) == 0 for x in g.args[term][1:]):
                terms[g.args[term][0]][k] = term
    result = list(following)
    later = range(min(terms, default=len(g.op)), len(g.op))
    counts = Counter(g.args[i][0] for i in later if g.op[i] == "choice")
    for unit, own in terms.items():
        if len(set(own.values())) == counts[unit]:
            yes, no = ([g.add(carries[k], g.args[i][n]) for k, i in own.items()] for n in (1, 2))
            for k, i in zip(own, g.branch(g.args[unit][0], yes, no), strict=True):
                result[k] = i
    return result
