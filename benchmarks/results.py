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
    """The machine's description, and a list of results for each run of a suite on a model."""
    path = FOLDER / f"{platform}.json"
    if not path.exists():
        return None, {}
    stored = json.loads(path.read_text())
    return stored["machine"], {k: [*map(from_fields, x)] for k, x in stored["runs"].items()}


def record(platform, machine, run, results):
    """Replace one run. Those of any other machine go, so that a table never mixes two."""
    known, runs = read(platform)
    runs = (runs if known == machine else {}) | {run: results}
    lines = [f"{json.dumps(k)}: {json.dumps([r._asdict() for r in x])}" for k, x in runs.items()]
    FOLDER.mkdir(exist_ok=True)
    body = ",\n".join(lines)
    text = f'{{"machine": {json.dumps(machine)}, "runs": {{\n{body}\n}}}}\n'
    (FOLDER / f"{platform}.json").write_text(text)
