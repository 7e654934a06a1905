"""Identify a model from logs. See docs/identification.md."""

from kinegrad.estimators.identification.arms.base_parameters import regressor
from kinegrad.estimators.identification.arms.excitation import Excitation, excite
from kinegrad.estimators.identification.fitting import fit
from kinegrad.estimators.identification.least_squares.problem import Status
from kinegrad.estimators.identification.regression import regress
from kinegrad.estimators.identification.results.fits import Fit
from kinegrad.estimators.identification.results.validation import Validation
from kinegrad.estimators.logs.log import Log
from kinegrad.estimators.logs.reading import read_log
from kinegrad.estimators.unknowns import bias, delay, inertia, param

__all__ = [
    "Excitation",
    "Fit",
    "Log",
    "Status",
    "Validation",
    "bias",
    "delay",
    "excite",
    "fit",
    "inertia",
    "param",
    "read_log",
    "regress",
    "regressor",
]
