"""An arm's regressor, and its base parameters: the combinations that torques can reveal.

The base parameters are found numerically, by orthogonalising the regressor's columns at random
states (Gautier, 1991). In the order used here, the usual parameters lead: a link's mass, mz and Iyy
are regrouped into the links before it, and an armature into the inertia that it adds to.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.dynamics.system import System
from kinegrad.estimators import pseudo_inertia, signals
from kinegrad.estimators.identification import preparation
from kinegrad.estimators.identification.arms import filtered_torques, inverse_dynamics
from kinegrad.estimators.identification.arms.inverse_dynamics import ArmMotion
from kinegrad.estimators.identification.least_squares.covariance import Sandwich
from kinegrad.estimators.parameter_space import ParameterSpace
from kinegrad.estimators.unknowns import ARM_PARAMS

_RANDOM_SAMPLES = 100  # at which the base parameters are found
_STANDARD_NAMES = ("m", "mx", "my", "mz", *(f"I{entry}" for entry in pseudo_inertia.ENTRIES))
_LAST_TO_LEAD = {"Iyy": 1, "mz": 1, "m": 2, "dof_armature": 3, "tendon_armature": 4}
# The ten entries of a pseudo-inertia, from the standard parameters about the body's origin.
_FROM_STANDARD = scipy.linalg.block_diag(np.eye(4), 0.5 - np.eye(3), -np.eye(3))


class Regressor(NamedTuple):
    """The torques are `matrix @ values`, where those parameters are all the model's.

    matrix (..., nv, P). names: such as `mx[link2]`, with inertias about the body's origin.
    base (B, P): each row combines parameters into a base parameter, `base @ values`.
    columns (B,): `matrix[..., columns] @ (base @ values)` gives the same torques, and has full rank
        for a rich enough motion.
    """

    matrix: np.ndarray
    names: list[str]
    values: np.ndarray
    base: np.ndarray
    columns: np.ndarray


class BaseParameter(NamedTuple):
    """A combination of parameters that a motion can reveal: the sum of `terms` times their values.

    The terms have the names of a `Regressor`. The first one names the combination.
    """

    value: float
    std: float
    initial: float
    terms: dict[str, float]

    @property
    def formula(self) -> str:
        first, *others = self.terms
        sizes = [f"{abs(self.terms[name]):.4g} ".removeprefix("1 ") for name in others]
        signs = ["-" if self.terms[name] < 0 else "+" for name in others]
        return first + "".join(map(" {} {}{}".format, signs, sizes, others))


def regressor(sys: System, qpos: ArrayLike, qvel: ArrayLike, qacc: ArrayLike) -> Regressor:
    """An arm's regressor: the torques [N m or N] are `matrix @ values`.

    The P parameters are ten for each body with a joint, about its origin and in its axes, then each
    joint's armature, damping and dry friction. Springs and bodies without a joint are left out.
    qpos, qvel, qacc: (..., nv), in rad or m, and seconds.

    Gives `matrix` (..., nv, P), the `names` and the model's `values` (P,), `base` (B, P), whose
    rows combine those into the base parameters, and the B `columns` of `matrix` that go with them.
    """
    with preparation.on_host(sys):
        space = ParameterSpace(preparation.in_float64(sys), ARM_PARAMS)
        inverse_dynamics.check_arm(space, "regressor")
        shape = (*checks.as_array("qpos", qpos).shape[:-1], sys.nv)
        checks.check_fits("len(qpos)", math.prod(shape[:-1]), 8 * sys.nv * len(space))
        named: dict[str, Any] = {"qpos": qpos, "qvel": qvel, "qacc": qacc}
        arrays = [np.reshape(checks.as_floats(k, x, shape), (-1, sys.nv)) for k, x in named.items()]
        requested = ArmMotion._make([*arrays, np.zeros((len(arrays[0]), sys.nu))])
        generic = inverse_dynamics.random_motion(sys, _RANDOM_SAMPLES)
        motion = ArmMotion(*map(np.concatenate, zip(generic, requested, strict=True)))
        matrix = _standard_regressor(space, motion)
    names, from_standard = _standard_parameters(space)
    theta = space.initial.copy()
    for block, body in zip(space.inertia_indices, np.unique(sys.jnt_bodyid), strict=True):
        theta[block] = pseudo_inertia.model_parameters(space.sys, body)
    values = np.linalg.solve(from_standard, theta)
    columns, base = _regrouped(matrix[:_RANDOM_SAMPLES], names)
    return Regressor(
        matrix[_RANDOM_SAMPLES:].reshape(*shape, len(names)), names, values, base, columns
    )


def estimate(
    space: ParameterSpace, theta: np.ndarray, sandwich: Sandwich
) -> dict[str, BaseParameter]:
    """The base parameters of a fit. What is no inertia or armature stands for itself."""
    with preparation.on_host():
        matrix = _standard_regressor(
            space, inverse_dynamics.random_motion(space.sys, _RANDOM_SAMPLES)
        )
    (names, from_standard), rows = _standard_parameters(space), np.eye(len(space))
    inertial = np.flatnonzero([x.endswith(("inertia", "armature", "mass")) for x in space.targets])
    columns, base = _regrouped(matrix[..., inertial], [names[k] for k in inertial])
    rows[np.ix_(inertial[columns], inertial)] = base
    kept = np.setdiff1d(np.arange(len(space)), np.delete(inertial, columns))
    of_theta = rows[kept] @ np.linalg.inv(from_standard)
    figures = np.c_[of_theta @ theta, sandwich.std(of_theta), of_theta @ space.initial].tolist()
    return {
        names[k]: BaseParameter(
            x[0], x[1], x[2], {names[j]: float(rows[k, j]) for j in [k, *np.flatnonzero(rows[k])]}
        )
        for k, x in zip(kept, figures, strict=True)
    }


def _standard_parameters(space: ParameterSpace) -> tuple[list[str], np.ndarray]:
    """Their names, and the matrix that gives `theta` from them."""
    names, matrix = list(space.names), np.eye(len(space))
    for block in space.inertia_indices:
        label = signals.element_names(space.sys.structure, "body")[
            space.entries[block[0]].indices[0]
        ]
        names[block[0] : block[-1] + 1] = [f"{name}[{label}]" for name in _STANDARD_NAMES]
        matrix[np.ix_(block, block)] = _FROM_STANDARD
    return names, matrix


def _standard_regressor(space: ParameterSpace, motion: ArmMotion) -> np.ndarray:
    """(samples, nv, P)."""
    model = preparation.simulation_model(space, True)
    jacobian = filtered_torques.regressor_of(model, space, space.initial)(motion)
    return np.asarray(np.moveaxis(jacobian, 0, -1) @ _standard_parameters(space)[1])


def _regrouped(matrix: np.ndarray, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The independent columns (B,) of a regressor, and how all (B, P) are regrouped into them."""
    stacked = matrix.reshape(-1, len(names))
    rank = [_LAST_TO_LEAD.get(name.partition("[")[0], 0) for name in names]
    threshold, basis, kept = 1e-6 * np.linalg.norm(stacked, axis=0).max(), stacked[:, :0], []
    for k in np.argsort(rank, kind="stable"):
        column = stacked[:, k] - basis @ (basis.T @ stacked[:, k])
        column -= basis @ (basis.T @ column)  # twice is enough, for Gram-Schmidt
        if (size := np.linalg.norm(column)) > threshold:
            basis = np.c_[basis, column / size]
            kept.append(k)
    columns = np.sort(np.array(kept, int))
    base = np.linalg.lstsq(stacked[:, columns], stacked)[0]
    return columns, np.where(np.abs(base) < 1e-7, 0.0, base)
