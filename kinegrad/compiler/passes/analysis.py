"""Data-flow analyses of the graph: dead-code elimination and uniformity analysis."""

from __future__ import annotations

from collections.abc import Sequence

from kinegrad.compiler.ir.graph import Graph


def data_inputs(g: Graph, i: int) -> Sequence[int]:
    """The nodes whose values flow into `i`, including along a loop's back edge."""
    if g.op[i] == "carry":
        return (g.attr[i].initial[i], g.attr[i].next_values[i])
    if g.op[i] == "loop" and g.attr[i].count is None:
        return (g.attr[i].condition,)
    return g.args[i]


def live_nodes(g: Graph, roots: Sequence[int]) -> list[int]:
    """The nodes that `roots` depend on, in order. All others are dead code."""
    live, worklist, args = set(roots), list(roots), g.args
    for node in worklist:
        for i in args[node] or data_inputs(g, node):
            if i not in live:
                live.add(i)
                worklist.append(i)
    return sorted(live)


def varying_nodes(g: Graph, live: Sequence[int]) -> set[int]:
    """The nodes that may differ between lanes. The rest are uniform, and computed as scalars."""
    op, args = g.op, g.args
    varying = {i for i in live if op[i] == "rows" or (op[i] == "argument" and g.attr[i][1])}
    undecided = [i for i in live if args[i] or op[i] == "carry"] if varying else []
    while undecided:  # one more sweep for each back edge along which variation spreads
        uniform = []
        for i in undecided:
            if varying.isdisjoint(args[i] or data_inputs(g, i)):
                uniform.append(i)
            else:
                varying.add(i)
        undecided = uniform if len(uniform) < len(undecided) else []
    return varying
