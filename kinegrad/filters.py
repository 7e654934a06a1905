"""Estimate the state, and parameters, from noisy sensors. See docs/estimation.md."""

from kinegrad.estimators.filtering.beliefs import Belief
from kinegrad.estimators.filtering.horizon import MHE
from kinegrad.estimators.filtering.kalman import EKF, UKF

__all__ = ["EKF", "MHE", "UKF", "Belief"]
