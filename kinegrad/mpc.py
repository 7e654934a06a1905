"""Model-predictive planning. See docs/planning.md."""

from kinegrad.control.blank import blank_system
from kinegrad.control.controller import Controller
from kinegrad.control.defaults import default_goal
from kinegrad.control.ilqr import ILQR
from kinegrad.control.planning import plan
from kinegrad.control.plans import Plan
from kinegrad.control.problem import Status
from kinegrad.control.sampling import CEM, MPPI
from kinegrad.control.shooting import Shooting
from kinegrad.control.user_dynamics import Dynamics

__all__ = [
    "CEM",
    "ILQR",
    "MPPI",
    "Controller",
    "Dynamics",
    "Plan",
    "Shooting",
    "Status",
    "blank_system",
    "default_goal",
    "plan",
]
