"""Policies trained on analytic gradients. See docs/training.md."""

from kinegrad.control.learning.evaluation import Evaluation, evaluate
from kinegrad.control.learning.methods import BPTT, SHAC
from kinegrad.control.learning.policies import Policy, load_policy
from kinegrad.control.learning.reports import Run
from kinegrad.control.learning.training import train

__all__ = ["BPTT", "SHAC", "Evaluation", "Policy", "Run", "evaluate", "load_policy", "train"]
