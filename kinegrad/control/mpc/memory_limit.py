"""Refusing a horizon, a number of substeps or of samples whose arrays cannot fit in memory."""

from __future__ import annotations

import math

import jax

from kinegrad import checks
from kinegrad.control.solvers.solver import Solver
from kinegrad.dynamics.model.state import field_shapes
from kinegrad.dynamics.model.structure import Structure


def check_sizes(s: Structure, horizon: int, substeps: int, solver: Solver) -> None:
    """Counts only the arrays that every solve holds at once. The error names the largest size."""
    width, n = 8 if jax.config.read("jax_enable_x64") else 4, 2 * s.nv + s.na
    samples, solver_floats = solver.footprint(horizon, n, s.nu)
    step = s.nq + s.nv + s.na + s.nu
    knot = sum(map(math.prod, field_shapes(s).values())) + 2 * s.nu * n  # a state, and two gains
    needed = width * horizon * (knot + solver_floats + samples * substeps * step)
    sizes = {"horizon": horizon, "substeps": substeps, "samples": samples}
    name = max(sizes, key=sizes.__getitem__)
    checks.check_fits(name, sizes[name], needed // sizes[name])
