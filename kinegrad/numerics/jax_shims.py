"""What the packages outside the compiler need from JAX's semi-private interfaces.

They import these from here and nowhere else, so that a new JAX breaks only this file and the
compiler's front end.
"""

from jax.experimental.multihost_utils import process_allgather

from kinegrad.compiler.frontend.program import Equation, Program
from kinegrad.compiler.frontend.tracing import (
    equally_varying,
    fresh_traces,
    is_eager,
    is_parallel,
    is_tracer,
    outside_any_trace,
    spec_of,
    while_loop,
)
from kinegrad.compiler.frontend.translation import to_program

__all__ = [
    "Equation",
    "Program",
    "equally_varying",
    "fresh_traces",
    "is_eager",
    "is_parallel",
    "is_tracer",
    "outside_any_trace",
    "process_allgather",
    "spec_of",
    "to_program",
    "while_loop",
]
