"""Model-predictive planning. See docs/planning.md."""

from kinegrad.control.controller import Controller
from kinegrad.control.defaults import default_goal
from kinegrad.control.ilqr import ILQR
from kinegrad.control.planning import plan
from kinegrad.control.plans import Plan
from kinegrad.control.problem import Status

__all__ = ["ILQR", "Controller", "Plan", "Status", "default_goal", "plan"]
