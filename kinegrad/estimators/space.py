"""The vector of all that is estimated, and what it does to a system and its signals."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.estimators import entries, inertias, signals
from kinegrad.estimators.estimates import Estimates
from kinegrad.estimators.inertias import Cone
from kinegrad.estimators.unknowns import as_unknowns

_TRIANGLE = np.array([np.diag(row) for row in 0.5 - np.eye(3)])  # second moments, from principal


class Space:
    """The layout of `theta` (P,), which has a number for each entry.

    A body's inertia takes ten places, a row of `bodies`. They hold its pseudo-inertia, which
    `reported` turns into the mass, centre of mass and tensor that users see.
    """

    def __init__(self, sys: System, params: Any) -> None:
        unknowns = as_unknowns(params)
        self.entries = found = [e for u in unknowns for e in entries.of_unknown(sys, u)]
        self.sys, self.names = sys, [e.name for e in found]
        self.start, self.low, self.high, self._sizes = (
            np.array([getattr(e, name) for e in found], float)
            for name in ("start", "low", "high", "size")
        )
        self.positive = np.array([e.positive for e in found], bool)
        self.targets = np.array([e.target for e in found], object)
        self.bodies = np.flatnonzero(self.targets == "inertia").reshape(-1, 10)
        self.prior_mean, std = np.array([e.prior for e in found]).reshape(-1, 2).T
        self.prior_weight = np.where(self.targets == "inertia", 0.0, std**-2.0)
        self._wholes = [u.target for u in unknowns if u.kind == "param" and u.elements is None]
        plain = [t for t in dict.fromkeys(self.targets) if hasattr(sys, t)]
        inertial = inertias.FIELDS if len(self.bodies) else ()
        self.moved = tuple(dict.fromkeys([*plain, *inertial]))  # the fields that theta sets
        self._check_overlap()
        self.cones = self._cones()

    def __len__(self) -> int:
        return len(self.names)

    def _check_overlap(self) -> None:
        taken = {
            (name, place)
            for body in (self.entries[k].places[0] for k in self.bodies[:, 0])
            for name, width in zip(inertias.FIELDS, (1, 3, 3, 4), strict=True)
            for place in range(body * width, (body + 1) * width)
        }
        for k, e in enumerate(self.entries):
            keys = [] if e.target == "inertia" else [(e.target, place) for place in e.places]
            if e.name in self.names[:k] or taken.intersection(keys):
                raise ArgumentError(f"params has {e.name} twice. Give each parameter once.")
            taken.update(keys)

    def _cones(self) -> list[Cone]:
        priors = [self.entries[ten[0]].prior[1] for ten in self.bodies]
        cones = [
            Cone(ten, inertias.BASIS, prior if prior < np.inf else None)
            for ten, prior in zip(self.bodies, priors, strict=True)
        ]
        own = self.targets == "body_inertia"
        singles = {
            e.places[0]: k for k, e in enumerate(self.entries) if own[k] and len(e.places) == 1
        }
        for body in range(self.sys.nbody):
            three = np.array([singles.get(3 * body + k, -1) for k in range(3)])
            if three.min() >= 0:
                moments = inertias.start_moments(self.sys, body)
                if np.all((self.low[three] <= moments) & (moments <= self.high[three])):
                    self.start[three], self._sizes[three] = moments, moments.max()
                    cones.append(Cone(three, _TRIANGLE, None))
        return cones

    def matrix(self, target: str, width: int) -> np.ndarray:
        """(parameters, width): which entries of a flat field or of a signal each one sets."""
        table = np.zeros((len(self), width))
        for k in np.flatnonzero(self.targets == target):
            table[k, self.entries[k].places] = 1
        return table

    def biases(self, signal: str) -> np.ndarray:
        return self.matrix(f"bias:{signal}", len(signals.owners(self.sys.structure, signal)))

    def _scattered(self, name: str, theta: Any, base: Any, xp: Any = np) -> Any:
        table = self.matrix(name, base.size)
        return xp.where(table.any(0), theta @ table, base.ravel()).reshape(base.shape)

    def traced_fields(self, theta: Any) -> dict[str, Any]:
        """As `fields`, in JAX, for a space without inertias."""
        return {k: self._scattered(k, theta, getattr(self.sys, k), jnp) for k in self.moved}

    def fields(self, theta: np.ndarray, distinct: bool = False) -> dict[str, np.ndarray]:
        """distinct: as in `inertias.fields`, and as `slopes` needs."""
        bases = {name: np.asarray(getattr(self.sys, name), float) for name in self.moved}
        found = {name: self._scattered(name, theta, base) for name, base in bases.items()}
        for ten in self.bodies:
            rows = inertias.fields(theta[ten], distinct)[0]
            for name, row in zip(inertias.FIELDS, rows, strict=True):
                found[name][self.entries[ten[0]].places[0]] = row
        return found

    def slopes(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        """The derivative of each field, with a leading axis of parameters."""
        shapes = {name: getattr(self.sys, name).shape for name in self.moved}
        found = {k: self.matrix(k, int(np.prod(x))).reshape(-1, *x) for k, x in shapes.items()}
        for ten in self.bodies:
            rows = inertias.fields(theta[ten], True)[1]
            for name, row in zip(inertias.FIELDS, rows, strict=True):
                found[name][ten, self.entries[ten[0]].places[0]] = row
        return found

    def loosened(self) -> System:
        """The system with a structure that serves every value, so that none causes a recompile."""
        nudge = 1e-5 * np.random.default_rng(0).uniform(1, 2, len(self)) * self.scales(self.start)
        nudged = self.sys.replace(**self.fields(self.start + nudge))
        return dataclasses.replace(self.sys, structure=nudged.structure)

    def reported(self, theta: np.ndarray) -> np.ndarray:
        values = theta.copy()
        for ten in self.bodies:
            values[ten] = inertias.reported(theta[ten])
        return values

    def unreported(self, theta: np.ndarray) -> np.ndarray:
        """(parameters, parameters): a row for each reported value, of how it moves `theta`."""
        table = np.eye(len(self))
        for ten in self.bodies:
            table[np.ix_(ten, ten)] = np.linalg.inv(inertias.reported_slopes(theta[ten]))
        return table

    def reported_scales(self, theta: np.ndarray) -> np.ndarray:
        """The size against which each reported value is large or small."""
        scales: np.ndarray = np.maximum(self._sizes, np.maximum(np.abs(theta), np.abs(self.start)))
        for ten in self.bodies:
            scales[ten] = inertias.sizes(theta[ten])
        return scales

    def scales(self, theta: np.ndarray) -> np.ndarray:
        """Likewise for `theta` itself."""
        scales = self.reported_scales(theta)
        scales[self.bodies[:, 1:4]] *= scales[self.bodies[:, :1]]
        return scales

    def by_name(self, values: Any, of_model: bool) -> Estimates:
        """of_model: whether the rest of a whole field has the model's values, or else zeros."""
        values, wholes = np.asarray(values, float), {}
        for name in self._wholes:
            whole = np.array(getattr(self.sys, name), float) * of_model
            for k in np.flatnonzero(self.targets == name):
                whole.flat[self.entries[k].places] = values[k]
            wholes[name] = whole
        return Estimates(zip(self.names, values.tolist(), strict=True), wholes)
