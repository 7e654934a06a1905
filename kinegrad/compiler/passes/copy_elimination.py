"""Copy elimination in loops: a branch writes straight to the loop's carried values and buffers.

An iteration that skips the branch then costs nothing. Without this pass, every carried value and
every stacked row is copied in every iteration.
"""

from __future__ import annotations

from kinegrad.compiler.ir.graph import BOOL, Graph
from kinegrad.compiler.ir.statements import (
    Instruction,
    Opcode,
    Statement,
    all_instructions,
    edit_instructions,
)
from kinegrad.compiler.passes.code_motion import Placement

_Predicate = tuple[int, bool]  # a condition, and the value that it must have
_Writes = dict[int | None, list[int]]  # the positions of the instructions that write each node
_Edits = dict[int, Instruction | None]  # replacements for instructions; None deletes one


def _choice_chain(
    g: Graph, placement: Placement, loop_node: int, node: int, default: int
) -> tuple[list[int], list[_Predicate]]:
    """The nested choices, outermost first, that make `node` either a new value or `default`.

    Also gives the conditions under which it is the new value.
    """
    chain: list[int] = []
    predicates: list[_Predicate] = []
    loop, region = g.attr[loop_node], placement.bodies[loop_node][0]
    in_while = loop.count is None and g.op[node] == "select" and placement.use_counts[node] == 1
    if in_while and g.args[node][::2] == (loop.condition, default):
        # This select keeps the values of the lanes that have left a while loop.
        chain, predicates, node = [node], [(loop.condition, True)], g.args[node][1]
    while (
        g.op[node] == "choice" and placement.use_counts[node] == 1 and default in g.args[node][1:]
    ):
        branch, yes, no = g.args[node]
        if placement.region_of[branch] is not region:
            break
        chain.append(node)
        predicates.append((g.args[branch][0], no == default))
        region, node = placement.bodies[branch][no != default], yes if no == default else no
    return (chain, predicates) if chain and g.op[chain[-1]] == "choice" else ([], [])


def dynamic_trip_count(g: Graph, placement: Placement, loop_node: int) -> int | None:
    """The loop-invariant node `n`, if all that a counted loop does is guarded by `index < n`."""
    loop = g.attr[loop_node]
    effects = [
        (loop.next_values[c], c) for c in placement.carries(loop_node) if loop.next_values[c] != c
    ]
    for stack in (i for i in placement.projections[loop_node] if g.op[i] == "stack"):
        effects += [(i, g.undefined(g.dtype[i])) for i in g.args[stack][1:]]
    tests = {
        g.args[g.args[i][0]][0] if g.op[i] == "choice" and g.args[i][2] == default else None
        for i, default in effects
        if i not in g.value or i != default
    }
    test = tests.pop() if len(tests) == 1 else None
    if test is None or g.op[test] != "lt" or g.args[test][0] != loop.index:
        return None
    limit: int = g.args[test][1]
    return None if g.loop_mask[limit] & loop.bit else limit


def write_in_place(
    g: Graph, placement: Placement, loop_node: int, body: list[Statement]
) -> list[Statement]:
    """The same loop body, with fewer copies."""
    instructions = all_instructions(body)
    writes: _Writes = {}
    for k, instruction in enumerate(instructions):
        if instruction.opcode is not Opcode.COMPUTE or g.op[instruction.target or 0] == "select":
            writes.setdefault(instruction.target, []).append(k)
    edits = _coalesce_carries(g, placement, loop_node, instructions, writes)
    edits |= _sink_stores(g, placement, loop_node, instructions, writes)
    by_id = {id(instructions[k]): edit for k, edit in edits.items()}
    if edits:
        edit_instructions(body, lambda x: by_id.get(id(x), x))
    return body


def _definition(
    instructions: list[Instruction], writes: _Writes, chain: list[int], default: int
) -> int:
    """The position of the instruction that gives the innermost choice its new value."""
    return next(k for k in writes[chain[-1]] if instructions[k].sources[0] != default)


def _coalesce_carries(
    g: Graph, placement: Placement, loop_node: int, instructions: list[Instruction], writes: _Writes
) -> _Edits:
    """Update a carried value inside the branch, if its old value is dead by then."""
    next_values = g.attr[loop_node].next_values
    chains = {
        carry: match
        for carry in placement.carries(loop_node)
        if g.dtype[carry] != BOOL  # a branch reads its condition outside any instruction
        and carry not in g.size
        and (match := _choice_chain(g, placement, loop_node, next_values[carry], carry))[0]
    }
    if not chains:
        return {}
    carry_of = {node: carry for carry, (chain, _) in chains.items() for node in chain}
    last_read = {
        source: k
        for k, instruction in enumerate(instructions)
        for source in instruction.sources
        if source in chains and carry_of.get(instruction.target or 0) != source
    }
    edits: _Edits = {}
    for carry, (chain, predicates) in chains.items():
        position = _definition(instructions, writes, chain, carry)
        if last_read.get(carry, 0) < position:
            edits |= {k: None for node in (carry, *chain) for k in writes[node]}
            varying = [p for p in predicates if p[0] in placement.varying]
            sources = (instructions[position].sources[0], *(condition for condition, _ in varying))
            polarities = [polarity for _, polarity in varying]
            edits[position] = Instruction(Opcode.UPDATE, carry, sources, polarities)
    return edits


def _sink_stores(
    g: Graph, placement: Placement, loop_node: int, instructions: list[Instruction], writes: _Writes
) -> _Edits:
    """Store a stacked value inside the branch, if it is undefined when the branch is skipped."""
    edits: _Edits = {}
    index = g.attr[loop_node].index
    for k, instruction in enumerate(instructions):
        if instruction.opcode is Opcode.STORE and instruction.sources[1:] == (index,):
            undefined = g.undefined(g.dtype[instruction.sources[0]])
            chain, _ = _choice_chain(g, placement, loop_node, instruction.sources[0], undefined)
            if chain:
                position = _definition(instructions, writes, chain, undefined)
                edits |= {j: None for node in chain for j in writes[node]} | {k: None}
                sources = (instructions[position].sources[0], instruction.sources[1])
                edits[position] = instruction._replace(sources=sources)
    return edits
