"""What the suite measures, and the file that keeps it. This imports no library."""

import json
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent / "results"
SLACK = 1.5  # on growth beyond the algorithm's own, for caches that a larger size overflows


class Result(NamedTuple):
    case: str
    model: str
    ours: float  # s
    theirs: float | None  # s, or None if the peer cannot run the case
    target: float  # the least acceptable theirs / ours
    note: str = ""
    compiling: float | None = None  # s, of our first call

    @property
    def ratio(self):
        return self.theirs / self.ours

    @property
    def missed(self):
        return self.theirs is not None and bool(self.ratio < self.target)


class Growth(NamedTuple):
    case: str
    axis: str
    sizes: list[int]
    seconds: list[float]
    megabytes: list[float]  # the peak of a call, above what was resident before it
    compiling: list[float]  # s
    powers: list[int]  # of the size, that the algorithm needs in time and in memory

    @property
    def missed(self):
        factor = self.sizes[-1] / self.sizes[0]
        floors = (0.0, 1.0)  # below a megabyte, resident memory is the allocator's noise
        return any(
            found[-1] > SLACK * factor**power * max(found[0], floor)
            for found, power, floor in zip(
                (self.seconds, self.megabytes), self.powers, floors, strict=True
            )
        )


def from_fields(fields):
    return Growth(**fields) if "axis" in fields else Result(**fields)


def read(platform):
    """For each run of a suite on a model: the machine's description, and the list of results."""
    path = FOLDER / f"{platform}.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {
        run: (machine, [*map(from_fields, found)])
        for machine, runs in stored.items()
        for run, found in runs.items()
    }


def record(platform, machine, run, results):
    """Replace one run. The others stay, each under the machine that made it."""
    lines = {}
    for name, (where, found) in (read(platform) | {run: (machine, results)}).items():
        line = f"{json.dumps(name)}: {json.dumps([r._asdict() for r in found])}"
        lines.setdefault(where, []).append(line)
    blocks = (f"{json.dumps(where)}: {{\n" + ",\n".join(x) + "\n}" for where, x in lines.items())
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{platform}.json").write_text("{" + ", ".join(blocks) + "}\n")
