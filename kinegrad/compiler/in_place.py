"""Let a branch write straight to its loop's memory, so that an iteration that skips it is free.

Without this, every carried value and every stacked row is copied in every iteration.
"""

from __future__ import annotations

from kinegrad.compiler.graph import BOOL, Graph
from kinegrad.compiler.placement import Placement
from kinegrad.compiler.steps import Repeat, Segment, Statement, Step, all_steps

Mask = tuple[int, bool]  # a condition, and the value that it must have


def _chain(
    g: Graph, placement: Placement, unit: int, node: int, rest: int
) -> tuple[list[int], list[Mask]]:
    """The nested choices, outermost first, that make `node` a new value or else `rest`."""
    chain: list[int] = []
    masks: list[Mask] = []
    loop, region = g.attr[unit], placement.bodies[unit][0]
    in_while = loop.count is None and g.op[node] == "select" and placement.readers[node] == 1
    if in_while and g.args[node][::2] == (loop.going, rest):  # finished lanes keep their values
        chain, masks, node = [node], [(loop.going, True)], g.args[node][1]
    while g.op[node] == "choice" and placement.readers[node] == 1 and rest in g.args[node][1:]:
        branch, yes, no = g.args[node]
        if placement.home[branch] is not region:
            break
        chain.append(node)
        masks.append((g.args[branch][0], no == rest))
        region, node = placement.bodies[branch][no != rest], yes if no == rest else no
    return (chain, masks) if chain and g.op[chain[-1]] == "choice" else ([], [])


def idle_from(g: Graph, placement: Placement, unit: int) -> int | None:
    """The node `n`, if all that a counted loop does is under one test `index < n`."""
    loop = g.attr[unit]
    effects = [(loop.following[c], c) for c in placement.carries(unit) if loop.following[c] != c]
    for stack in (i for i in placement.members[unit] if g.op[i] == "stack"):
        effects += [(i, g.unread(g.dtype[i])) for i in g.args[stack][1:]]
    tests = {
        g.args[g.args[i][0]][0] if g.op[i] == "choice" and g.args[i][2] == rest else None
        for i, rest in effects
        if i not in g.value or i != rest
    }
    test = tests.pop() if len(tests) == 1 else None
    if test is None or g.op[test] != "lt" or g.args[test][0] != loop.index:
        return None
    limit: int = g.args[test][1]
    return None if g.loops[limit] & loop.bit else limit


def write_in_place(
    g: Graph, placement: Placement, unit: int, body: list[Statement]
) -> list[Statement]:
    """The same loop body, with fewer copies."""
    steps = list(all_steps(body))
    writes: dict[int | None, list[int]] = {}
    for k, step in enumerate(steps):
        writes.setdefault(step.target, []).append(k)
    changed: dict[int, Step | None] = {}

    def innermost(chain: list[int], rest: int) -> int:
        return next(k for k in writes[chain[-1]] if steps[k].sources[0] != rest)

    chains = {
        carry: found
        for carry in placement.carries(unit)
        if g.dtype[carry] != BOOL  # a branch's test is no step, so its read would be missed
        and (found := _chain(g, placement, unit, g.attr[unit].following[carry], carry))[0]
    }
    owner = {node: carry for carry, (chain, _) in chains.items() for node in chain}
    last_read = {
        source: k
        for k, step in enumerate(steps)
        for source in step.sources
        if owner.get(step.target or 0) != source
    }
    for carry, (chain, masks) in chains.items():
        place = innermost(chain, carry)
        if last_read.get(carry, 0) < place:
            changed |= {k: None for node in (carry, *chain) for k in writes[node]}
            masks = [mask for mask in masks if mask[0] in placement.varying]
            sources = (steps[place].sources[0], *(condition for condition, _ in masks))
            changed[place] = Step("update", carry, sources, [wanted for _, wanted in masks])

    for k, step in enumerate(steps):
        if step.kind == "store" and step.sources[1:] == (g.attr[unit].index,):
            rest = g.unread(g.dtype[step.sources[0]])
            if chain := _chain(g, placement, unit, step.sources[0], rest)[0]:
                place = innermost(chain, rest)
                changed |= {j: None for node in chain for j in writes[node]} | {k: None}
                changed[place] = step._replace(sources=(steps[place].sources[0], step.sources[1]))
    replacements = {id(steps[k]): step for k, step in changed.items()}
    return _replaced(body, replacements) if changed else body


def _replaced(statements: list[Statement], changed: dict[int, Step | None]) -> list[Statement]:
    kept = []
    for s in statements:
        if isinstance(s, Segment):
            s.steps = [new for step in s.steps if (new := changed.get(id(step), step))]
        else:
            s.body = _replaced(s.body, changed)
        if isinstance(s, Repeat) or (s.steps if isinstance(s, Segment) else s.body):
            kept.append(s)
    return kept
