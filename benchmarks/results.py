"""What the suite measures, and the file that keeps it. This imports no other library."""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent / "results"
# Growth may exceed the algorithm's own by this factor, since a larger size overflows the caches.
SLACK = 1.5
RELEASE = "c3b99d0"  # the commit against which starts are timed
LOOSE = "†"  # marks a difference from MuJoCo where the contact points need not be the same


class Provenance(NamedTuple):
    version: str
    machine: str

    def __str__(self):
        return f"{self.version}, on {self.machine}"


class RobotCase(NamedTuple):
    """A case that every robot runs."""

    title: str
    heading: str
    target: float  # the least acceptable ratio for each robot
    median_target: float

    def results(self, measured):
        """Those of this case that have a ratio."""
        return [r for r in measured if type(r) is Result and r.case == self.title and r.theirs]

    def median(self, measured):
        return statistics.median(r.ratio for r in self.results(measured))

    def misses_median(self, measured):
        return bool(self.results(measured)) and self.median(measured) < self.median_target


CASES = ONE_ROLLOUT, MANY_ROLLOUTS, JACOBIANS, COLD_START, WARM_START = (
    RobotCase("One rollout, against `mujoco.rollout`", "One rollout", 1.2, 2),
    RobotCase("64 rollouts, against `mujoco.rollout`", "64 rollouts", 2.5, 5),
    RobotCase("Jacobians along a rollout, against `mjd_transitionFD`", "Jacobians", 8, 15),
    RobotCase(f"First control with an empty cache, against `{RELEASE}`", "Cold start", 3, 4),
    RobotCase(f"First control with a warm cache, against `{RELEASE}`", "Warm start", 2, 3),
)


class Refusal(NamedTuple):
    """A robot that `kinegrad.load` refuses."""

    model: str
    reason: str

    missed = False


class Result(NamedTuple):
    case: str
    model: str
    ours: float  # s
    theirs: float | None  # s, or None if the peer cannot run the case
    target: float  # the least acceptable theirs / ours
    note: str = ""
    compiling: float | None = None  # s, the time of our first call

    @property
    def ratio(self):
        return self.theirs / self.ours

    @property
    def missed(self):
        return self.theirs is not None and bool(self.ratio < self.target)


class Outcome(NamedTuple):
    """One row of a table of results in closed loop."""

    case: str  # the table's title
    model: str
    cells: dict[str, str]  # by heading
    missed: bool


class Growth(NamedTuple):
    case: str
    axis: str
    sizes: list[int]
    seconds: list[float]
    megabytes: list[float]  # the peak of a call, above what was resident before it
    compiling: list[float]  # s
    powers: list[int]  # the exponents of the size in the algorithm's time and memory

    @property
    def missed(self):
        factor = self.sizes[-1] / self.sizes[0]
        floors = (0.0, 1.0)  # below a megabyte, resident memory is the allocator's noise
        return any(
            values[-1] > SLACK * factor**power * max(values[0], floor)
            for values, power, floor in zip(
                (self.seconds, self.megabytes), self.powers, floors, strict=True
            )
        )


def from_fields(fields):
    kinds = (Result, Outcome, Growth, Refusal)
    return next(kind for kind in kinds if set(fields) <= set(kind._fields))(**fields)


def read(platform):
    """For each run of a suite on a model: its `Provenance`, and the list of results."""
    path = FOLDER / f"{platform}.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {
        run: (Provenance(*provenance.split(", on ", 1)), [*map(from_fields, rows)])
        for provenance, runs in stored.items()
        for run, rows in runs.items()
    }


def record(platform, provenance, run, results):
    """Replace one run. The others stay, each under the version and the machine that made it."""
    lines = {}
    for name, (made_by, run_results) in (read(platform) | {run: (provenance, results)}).items():
        line = f"{json.dumps(name)}: {json.dumps([r._asdict() for r in run_results])}"
        lines.setdefault(str(made_by), []).append(line)
    blocks = (
        f"{json.dumps(made_by)}: {{\n" + ",\n".join(x) + "\n}" for made_by, x in lines.items()
    )
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{platform}.json").write_text("{" + ", ".join(blocks) + "}\n")
