"""An arm's regressor, and its base parameters: the combinations that torques can reveal."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.dynamics.system import System
from kinegrad.estimators import inertias, signals
from kinegrad.estimators.identification import regression, setting, shooting
from kinegrad.estimators.identification.regression import Motion
from kinegrad.estimators.space import Space
from kinegrad.estimators.unknowns import ARM_PARAMS

_STANDARD = ("m", "mx", "my", "mz", *(f"I{entry}" for entry in inertias.ENTRIES))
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


def random_motion(sys: System, count: int) -> Motion:
    qpos, qvel, qacc = np.random.default_rng(0).normal(size=(3, count, sys.nv))
    return Motion(1.5 * qpos, qvel, 3 * qacc, np.zeros((count, sys.nu)))


def regressor(sys: System, qpos: ArrayLike, qvel: ArrayLike, qacc: ArrayLike) -> Regressor:
    """For each body with a joint, and each joint's armature, damping and dry friction.

    qpos, qvel, qacc: (..., nv). Springs and bodies without a joint are left out.
    """
    with setting.on_host():
        space = Space(setting.in_float64(sys), ARM_PARAMS)
        regression.check_arm(space, "regressor")
        shape = (*checks.as_array("qpos", qpos).shape[:-1], sys.nv)
        named: dict[str, Any] = {"qpos": qpos, "qvel": qvel, "qacc": qacc}
        given = [np.reshape(checks.as_floats(k, x, shape), (-1, sys.nv)) for k, x in named.items()]
        own, generic = (
            Motion._make([*given, np.zeros((len(given[0]), sys.nu))]),
            random_motion(sys, 100),
        )
        motion = Motion(*map(np.concatenate, zip(generic, own, strict=True)))
        model, theta = shooting.simulated(space, True), space.start
        slopes = regression.torque_slopes(
            model, space.fields(theta, True), space.slopes(theta), motion
        )
    matrix, names, values = np.moveaxis(np.array(slopes), 0, -1), list(space.names), theta.copy()
    for ten, body in zip(space.bodies, np.unique(sys.jnt_bodyid), strict=True):
        matrix[..., ten] = matrix[..., ten] @ _FROM_STANDARD
        values[ten] = np.linalg.solve(_FROM_STANDARD, inertias.exact(space.sys, body))
        label = signals.element_names(sys.structure, "body")[body]
        names[ten[0] : ten[-1] + 1] = [f"{name}[{label}]" for name in _STANDARD]

    stacked = matrix[:100].reshape(-1, len(names))
    triangle, order = scipy.linalg.qr(stacked, mode="r", pivoting=True)
    columns = np.sort(order[: np.sum(np.abs(np.diag(triangle)) > 1e-6 * abs(triangle[0, 0]))])
    base = np.linalg.lstsq(stacked[:, columns], stacked)[0]
    base[np.abs(base) < 1e-8] = 0
    return Regressor(matrix[100:].reshape(*shape, len(names)), names, values, base, columns)
