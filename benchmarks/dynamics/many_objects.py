"""One rollout of 10, 30 and 100 boxes in piles against MuJoCo, and how its cost grows."""

import numpy as np

from benchmarks.dynamics.against_mujoco import kinegrad_rollouts, rollouts
from benchmarks.dynamics.growth import peak_megabytes
from benchmarks.dynamics.piles import piles
from benchmarks.results import Growth
from benchmarks.workload import HORIZON

CASE = "One rollout of free boxes in piles, against `mujoco.rollout`"
COUNTS, TARGET = (10, 30, 100), 0.7


def run(path):
    kind, measured, megabytes = path.name, [], []
    for count in COUNTS:
        (m, d), ctrls = piles(count, kind), np.zeros((1, HORIZON, 0))
        rollout = kinegrad_rollouts(m, d, ctrls)
        result = rollouts(CASE, f"{count} in {kind}", rollout, m, d, ctrls, TARGET)
        measured.append(result)
        megabytes.append(peak_megabytes(rollout))
        yield result._replace(note=f"{d.ncon} contacts; positions differ by {result.note}")
    seconds, compiling = [r.ours for r in measured], [r.compiling for r in measured]
    yield Growth(f"A rollout of {kind}", "boxes", COUNTS, seconds, megabytes, compiling, (1, 1))
