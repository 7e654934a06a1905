"""Cost terms for `mpc.plan`. Add them with `+`. See docs/planning.md."""

from kinegrad.control.cost_library import effort, orientation, reach, residual, scalar, state
from kinegrad.control.terms import Cost

__all__ = ["Cost", "effort", "orientation", "reach", "residual", "scalar", "state"]
