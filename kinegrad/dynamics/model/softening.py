"""The options that change how a contact starts."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from kinegrad import checks
from kinegrad.errors import ArgumentError
from kinegrad.numerics.jax_shims import is_tracer

_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "margin": ("at least 0", lambda x: 0 <= x < math.inf),
    "width": ("above 0", lambda x: 0 < x < math.inf),
    "time": ("above 0", lambda x: 0 < x < math.inf),
    "impedance": ("between 0 and 1", lambda x: 0 < x < 1),
}


@dataclass(frozen=True, kw_only=True)
class Softening:
    """For `sys.replace(softening=...)`. It changes every contact but those within one robot.

    margin [m]: added to the contact's margin, so that force starts this much earlier.
    width [m]: the depth over which the impedance rises, `solimp[2]`.
    impedance: its value where the force starts, `solimp[0]`.
    time [s]: the time constant `solref[0]`, at critical damping.
    derivatives_only: keep the motion exact, and take only its derivatives from the softened model.
    impedance_slope: if False, derivatives treat each contact's impedance as a constant.

    None keeps the model's own `width`, `impedance` or `time`.
    """

    margin: float = 0.01
    width: float | None = 0.04
    impedance: float | None = 0.001
    time: float | None = None
    derivatives_only: bool = False
    impedance_slope: bool = True

    def __post_init__(self) -> None:
        for name, (needed, is_valid) in _RANGES.items():
            if (value := getattr(self, name)) is None and name != "margin":
                continue
            if is_tracer(value):
                raise ArgumentError(f"A Softening is static, so its {name} cannot be traced.")
            checks.check_shape(name, checks.as_array(name, value), (), "a Softening")
            value = vars(self)[name] = float(value)
            if not is_valid(value):
                raise ArgumentError(f"The {name} of a Softening must be {needed}, not {value}.")
        for name in ("derivatives_only", "impedance_slope"):
            vars(self)[name] = bool(getattr(self, name))

    @property
    def changes_forces(self) -> bool:
        """Whether the softened model has other forces, and not only other derivatives."""
        return (self.margin, self.width, self.impedance, self.time) != (0, None, None, None)


@dataclass(frozen=True, kw_only=True)
class ContinuousImpacts:
    """For `sys.replace(impacts=...)`. A step is then smooth in the time at which a contact begins.

    A contact's force counts for the share of the nearby steps that it lasts. The motion tends to
    MuJoCo's as the step shrinks, and a contact at rest is MuJoCo's.
    substeps: into which each step is cut. Derivatives follow the trend if a bounce lasts for about
        15 of them or more.
    """

    substeps: int = 4

    def __post_init__(self) -> None:
        vars(self)["substeps"] = checks.positive_integer("substeps", self.substeps)
