"""The parameter vector `theta`, and how it maps to a system's fields and to biases of signals."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.estimators import entries, pseudo_inertia, signals
from kinegrad.estimators.estimates import Estimates
from kinegrad.estimators.pseudo_inertia import PsdConstraint
from kinegrad.estimators.unknowns import as_unknowns

# The second moments from the principal moments of inertia. They are positive exactly when the
# moments meet the triangle inequalities.
_TRIANGLE_BASIS = np.array([np.diag(row) for row in 0.5 - np.eye(3)])


class ParameterSpace:
    """The layout of `theta` (P,), with its initial value, bounds, priors and constraints.

    A body's inertia takes ten entries, whose indices are a row of `inertia_indices`. They hold its
    pseudo-inertia, which `reported` turns into the mass, centre of mass and tensor that users see.
    """

    def __init__(self, sys: System, params: Any) -> None:
        unknowns = as_unknowns(params)
        self.entries = [e for u in unknowns for e in entries.expand_unknown(sys, u)]
        self.sys, self.names = sys, [e.name for e in self.entries]
        self.initial, self.low, self.high, self._typical_scales = (
            np.array([getattr(e, name) for e in self.entries], float)
            for name in ("initial", "low", "high", "scale")
        )
        self.positive = np.array([e.positive for e in self.entries], bool)
        self.targets = np.array([e.target for e in self.entries], object)
        self.inertia_indices = np.flatnonzero(self.targets == "inertia").reshape(-1, 10)
        self.prior_mean, std = np.array([e.prior for e in self.entries]).reshape(-1, 2).T
        self.prior_weight = np.where(self.targets == "inertia", 0.0, std**-2.0)
        self.has_default_prior = np.array([e.has_default_prior for e in self.entries], bool)
        self._whole_fields = [
            u.target for u in unknowns if u.kind == "param" and u.elements is None
        ]
        direct = [t for t in dict.fromkeys(self.targets) if hasattr(sys, t)]
        inertial = pseudo_inertia.FIELDS if len(self.inertia_indices) else ()
        self.field_names = tuple(dict.fromkeys([*direct, *inertial]))
        self._check_overlap()
        self.psd_constraints = self._find_psd_constraints()

    def __len__(self) -> int:
        return len(self.names)

    def _check_overlap(self) -> None:
        taken = {
            (name, index)
            for body in (self.entries[k].indices[0] for k in self.inertia_indices[:, 0])
            for name, width in zip(pseudo_inertia.FIELDS, (1, 3, 3, 4), strict=True)
            for index in range(body * width, (body + 1) * width)
        }
        for k, e in enumerate(self.entries):
            keys = [] if e.target == "inertia" else [(e.target, index) for index in e.indices]
            if e.name in self.names[:k] or taken.intersection(keys):
                raise ArgumentError(f"params has {e.name} twice. Give each parameter once.")
            taken.update(keys)

    def _find_psd_constraints(self) -> list[PsdConstraint]:
        """One for each full inertia, and one for each body whose three moments are all unknown."""
        priors = [self.entries[block[0]].prior[1] for block in self.inertia_indices]
        constraints = [
            PsdConstraint(block, pseudo_inertia.BASIS, prior if prior < np.inf else None)
            for block, prior in zip(self.inertia_indices, priors, strict=True)
        ]
        is_moment = self.targets == "body_inertia"
        by_index = {
            e.indices[0]: k
            for k, e in enumerate(self.entries)
            if is_moment[k] and len(e.indices) == 1
        }
        for body in range(self.sys.nbody):
            indices = np.array([by_index.get(3 * body + k, -1) for k in range(3)])
            if indices.min() >= 0:
                moments = pseudo_inertia.initial_moments(self.sys, body)
                if np.all((self.low[indices] <= moments) & (moments <= self.high[indices])):
                    self.initial[indices], self._typical_scales[indices] = moments, moments.max()
                    constraints.append(PsdConstraint(indices, _TRIANGLE_BASIS, None))
        return constraints

    def selection_matrix(self, target: str, width: int) -> np.ndarray:
        """(P, width): a one where a parameter sets an entry of a flattened field or a signal."""
        table = np.zeros((len(self), width))
        for k in np.flatnonzero(self.targets == target):
            table[k, self.entries[k].indices] = 1
        return table

    def biases(self, signal: str) -> np.ndarray:
        """(P, entries): the selection matrix of a signal's biases."""
        return self.selection_matrix(
            f"bias:{signal}", len(signals.element_ids(self.sys.structure, signal))
        )

    def _scattered(self, name: str, theta: Any, base: Any, xp: Any = np) -> Any:
        table = self.selection_matrix(name, base.size)
        return xp.where(table.any(0), theta @ table, base.ravel()).reshape(base.shape)

    def traced_fields(self, theta: Any) -> dict[str, Any]:
        """As `fields`, in JAX, for a space without inertias."""
        return {k: self._scattered(k, theta, getattr(self.sys, k), jnp) for k in self.field_names}

    def fields(self, theta: np.ndarray, distinct: bool = False) -> dict[str, np.ndarray]:
        """The fields that `theta` sets.

        distinct: whether to separate equal principal moments, as `field_jacobians` does.
        """
        bases = {name: np.asarray(getattr(self.sys, name), float) for name in self.field_names}
        fields = {name: self._scattered(name, theta, base) for name, base in bases.items()}
        for block in self.inertia_indices:
            rows = pseudo_inertia.fields(theta[block], distinct)[0]
            for name, row in zip(pseudo_inertia.FIELDS, rows, strict=True):
                fields[name][self.entries[block[0]].indices[0]] = row
        return fields

    def field_jacobians(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        """The derivative of each field, with a leading axis of parameters."""
        shapes = {name: getattr(self.sys, name).shape for name in self.field_names}
        jacobians = {
            k: self.selection_matrix(k, int(np.prod(x))).reshape(-1, *x) for k, x in shapes.items()
        }
        for block in self.inertia_indices:
            rows = pseudo_inertia.fields(theta[block], True)[1]
            for name, row in zip(pseudo_inertia.FIELDS, rows, strict=True):
                jacobians[name][block, self.entries[block[0]].indices[0]] = row
        return jacobians

    def unpinned_system(self) -> System:
        """The system with no estimated value pinned as a constant, so that none recompiles it."""
        perturbation = (
            1e-5 * np.random.default_rng(0).uniform(1, 2, len(self)) * self.scales(self.initial)
        )
        perturbed = self.sys.replace(**self.fields(self.initial + perturbation))
        return dataclasses.replace(self.sys, structure=perturbed.structure)

    def reported(self, theta: np.ndarray) -> np.ndarray:
        """The values that users see, in which each pseudo-inertia is converted."""
        values = theta.copy()
        for block in self.inertia_indices:
            values[block] = pseudo_inertia.reported(theta[block])
        return values

    def from_reported_jacobian(self, theta: np.ndarray) -> np.ndarray:
        """(P, P): the derivative of `theta`, with a row for each reported value."""
        table = np.eye(len(self))
        for block in self.inertia_indices:
            table[np.ix_(block, block)] = np.linalg.inv(
                pseudo_inertia.reported_jacobian(theta[block])
            )
        return table

    def reported_scales(self, theta: np.ndarray) -> np.ndarray:
        """A typical magnitude for each reported value."""
        scales: np.ndarray = np.maximum(
            self._typical_scales, np.maximum(np.abs(theta), np.abs(self.initial))
        )
        for block in self.inertia_indices:
            scales[block] = pseudo_inertia.reported_scales(theta[block])
        return scales

    def scales(self, theta: np.ndarray) -> np.ndarray:
        """A typical magnitude for each entry of `theta`."""
        scales = self.reported_scales(theta)
        scales[self.inertia_indices[:, 1:4]] *= scales[self.inertia_indices[:, :1]]
        return scales

    def by_name(self, values: Any, fill_from_model: bool) -> Estimates:
        """The values (P,), under their names.

        fill_from_model: whether the entries of a whole field that are not estimated hold the
            model's values, or else zeros.
        """
        values, whole_fields = np.asarray(values, float), {}
        for name in self._whole_fields:
            whole = np.array(getattr(self.sys, name), float) * fill_from_model
            for k in np.flatnonzero(self.targets == name):
                whole.flat[self.entries[k].indices] = values[k]
            whole_fields[name] = whole
        return Estimates(zip(self.names, values.tolist(), strict=True), whole_fields)
