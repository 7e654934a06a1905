"""Decides whether a fit is poor, and says why."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinegrad.dynamics.model.enums import JointType
from kinegrad.estimators import signals
from kinegrad.estimators.identification.diagnosis.causes import MisfitProbe, find_causes
from kinegrad.estimators.identification.diagnosis.mistakes import Catalogue
from kinegrad.estimators.identification.least_squares.problem import Iterate, Status
from kinegrad.estimators.logs.tracks import Dataset
from kinegrad.estimators.parameter_space import ParameterSpace

# Above the first misfit, causes are looked for. Above the second, a fit is poor without one.
_SUSPECT, _POOR = 0.03, 0.7
_POOR_WITHOUT_INPUT = 0.3  # where an input is missing from the logs
_MAX_FACTOR = 3.5  # by which a mass or another positive value plausibly differs from the model's
_MAX_SCALES = 10.0  # the same for any other value, in multiples of the largest in its field


class Diagnosis(NamedTuple):
    is_poor: bool
    notes: list[str]


def judge(
    probe: MisfitProbe, space: ParameterSpace, data: Dataset, iterate: Iterate, names: Sequence[str]
) -> Diagnosis:
    """names: of the misfit's channels, which are those of `data` or else the joints' torques."""
    misfit, theta, diverged = probe.original, iterate.theta, iterate.status == Status.NON_FINITE
    if not _shows_motion(data):
        return Diagnosis(True, ["The logs show no motion above their noise, so they fix nothing."])

    def dof_misfit(dof: int, channels: Sequence[int]) -> float:
        return float(misfit.channels[list(channels) if names is data.names else [dof]].max())

    causes, absent = [], _absent_inputs(space, data)
    if misfit.overall > _SUSPECT:
        mistakes = Catalogue(space.sys.structure, data, dof_misfit)
        causes = find_causes(probe, mistakes, data, space.initial, theta)
    if diverged and not causes:
        return Diagnosis(False, [])
    if not causes and absent and misfit.overall > _POOR_WITHOUT_INPUT:
        causes = [f"an input is missing, since the logs have no {absent}"]
    notes = _implausible_values(space, theta)
    if not causes and misfit.overall <= _POOR:
        return Diagnosis(False, notes)
    worst = int(misfit.channels.argmax())
    summary = (
        f"The model does not explain the logs: its error in {names[worst]}, beyond the noise, is "
        f"{min(misfit.channels[worst], 1e3):.2g} times a trivial predictor's."
    )
    cause = (
        "No one mistake in the logs accounts for it. Check the model, and what params leaves out."
    )
    if causes:
        cause = f"Likely cause: {'; or '.join(causes)}."
    return Diagnosis(True, [summary, cause, *notes])


def _shows_motion(data: Dataset) -> bool:
    """Whether any channel varies by clearly more than it does from one sample to the next."""
    for channel in np.concatenate([track.measured for track in data.tracks]).T:
        x = channel[np.isfinite(channel)]
        if len(x) > 2 and x.var() > 0.6 * np.mean(np.diff(x) ** 2) + 1e-18:
            return True
    return False


def _absent_inputs(space: ParameterSpace, data: Dataset) -> str:
    """The inputs that are zero throughout, though the model has an actuator for them."""
    s = space.sys.structure
    unused = ~np.any([track.inputs.any(0) for track in data.tracks], 0)
    if unused.all():
        return "ctrl or torque" if s.nu or np.any(s.jnt_type != JointType.FREE) else ""
    names = np.array(signals.labels(s, "torque" if data.by_torque else "ctrl"))
    return " or ".join(names[unused & (s.dof_actuators.any(1) if data.by_torque else True)])


def _implausible_values(space: ParameterSpace, theta: np.ndarray) -> list[str]:
    initial, values = space.reported(space.initial), space.reported(theta)
    is_mass = np.array([name.startswith("body_mass[") for name in space.names])
    with np.errstate(all="ignore"):
        by_factor = np.abs(np.log(values / initial)) > np.log(_MAX_FACTOR)
    # A field that is zero throughout the model, as friction often is, gives nothing to go by.
    stated = [x == "inertia" or np.any(getattr(space.sys, x, 0)) for x in space.targets]
    by_scale = stated & (
        np.abs(values - initial) > _MAX_SCALES * space.reported_scales(space.initial)
    )
    moved = np.flatnonzero(np.where(space.positive | is_mass, by_factor, by_scale))
    if not len(moved):
        return []
    changes = ", ".join(f"{space.names[k]} from {initial[k]:.3g} to {values[k]:.3g}" for k in moved)
    return [f"Moved implausibly far, unless the model's value was only a guess: {changes}."]
