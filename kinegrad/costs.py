"""Cost terms for `mpc.plan` and `mpc.Controller`. Add them with `+`. See docs/costs.md.

Each function describes a residual r, and its term is ½·weight·r², summed over the entries. A weight
is a scalar, or has one entry for each of r. A frame is the name of a site, else a body, else a
geom. A `target` that is an array may also be a `reference`, which moves with time.
"""

from kinegrad.control.costs.library.custom import residual, robust, scalar
from kinegrad.control.costs.library.distances import distance, separation
from kinegrad.control.costs.library.frames import (
    angular_velocity,
    height,
    orientation,
    reach,
    upright,
    velocity,
)
from kinegrad.control.costs.library.legged import (
    capture_point,
    center_of_mass,
    center_of_mass_velocity,
    gait,
)
from kinegrad.control.costs.library.sensors import sensor
from kinegrad.control.costs.library.states import (
    control_rate,
    effort,
    joint_velocity,
    posture,
    state,
    track,
)
from kinegrad.control.costs.references import reference
from kinegrad.control.costs.terms import Cost
from kinegrad.control.costs.walking.assembly import walking

__all__ = [
    "Cost",
    "angular_velocity",
    "capture_point",
    "center_of_mass",
    "center_of_mass_velocity",
    "control_rate",
    "distance",
    "effort",
    "gait",
    "height",
    "joint_velocity",
    "orientation",
    "posture",
    "reach",
    "reference",
    "residual",
    "robust",
    "scalar",
    "sensor",
    "separation",
    "state",
    "track",
    "upright",
    "velocity",
    "walking",
]
