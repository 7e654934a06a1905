"""Find the inputs of a program that it updates at an index that is known only at run time."""

from __future__ import annotations

import functools

from kinegrad.compiler.frontend.program import Equation, Program

_KEEP_THE_BUFFER = ("reshape", "convert_element_type", "stop_gradient", "copy", "copy_p")


@functools.lru_cache(256)
def written_inputs(program: Program) -> frozenset[int]:
    """The positions of those inputs. A loop keeps such an array in memory."""
    variables = set(program.inputs)
    for eqn in program.equations:
        if not variables.isdisjoint(eqn.inputs):
            variables.update(eqn.outputs)
    written: set[int] = set()
    for eqn in reversed(program.equations):
        indices = _indices(eqn)
        passes_on = (indices or eqn.name in _KEEP_THE_BUFFER) and eqn.outputs[0] in written
        if passes_on or not variables.isdisjoint(indices):
            written.add(eqn.inputs[0])
        for body, inputs in _bodies(eqn):
            written.update(inputs[k] for k in written_inputs(body))
    return frozenset(k for k, var in enumerate(program.inputs) if var in written)


def _indices(eqn: Equation) -> tuple[int, ...]:
    if eqn.name == "dynamic_update_slice":
        return eqn.inputs[2:]
    return eqn.inputs[1:2] if eqn.name.startswith("scatter") else ()


def _bodies(eqn: Equation) -> list[tuple[Program, tuple[int, ...]]]:
    """The programs that `eqn` runs, each with the variables that are its inputs."""
    match eqn.name:
        case "call" | "scan":
            return [(eqn.params["body"], eqn.inputs)]
        case "while":
            return [(eqn.params["body_jaxpr"], eqn.inputs[eqn.params["cond_nconsts"] :])]
        case "cond":
            return [(branch, eqn.inputs[1:]) for branch in eqn.params["branches"]]
    return []
