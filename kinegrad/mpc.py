"""Model-predictive planning. See docs/planning.md."""

from kinegrad.control.costs.defaults import default_goal
from kinegrad.control.mpc.closed_loop.controller import Controller
from kinegrad.control.mpc.closed_loop.health import Health
from kinegrad.control.mpc.plan_result import Plan
from kinegrad.control.mpc.planning import plan
from kinegrad.control.solvers.cem import CEM
from kinegrad.control.solvers.ilqr.driver import ILQR
from kinegrad.control.solvers.mppi import MPPI
from kinegrad.control.solvers.problem import Status
from kinegrad.control.solvers.shooting import Shooting
from kinegrad.control.solvers.solver import Solver
from kinegrad.control.solvers.user_result import SolverResult
from kinegrad.control.transcription.blank_system import blank_system
from kinegrad.control.transcription.user_dynamics import Dynamics

__all__ = [
    "CEM",
    "ILQR",
    "MPPI",
    "Controller",
    "Dynamics",
    "Health",
    "Plan",
    "Shooting",
    "Solver",
    "SolverResult",
    "Status",
    "blank_system",
    "default_goal",
    "plan",
]
