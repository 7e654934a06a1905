"""Bipeds walk, turn and take a push under `costs.walking` and a default controller, on C MuJoCo.

An episode starts from the model's keyframe, or `qpos0`. The robot walks straight on, then turns as
it walks, and is then pushed at a random moment of its gait. The seeds' pushes go all round. A speed
is a mean that leaves out the first seconds of its command.

The Berkeley Humanoid's knees cannot bear its weight, so it is also tried with its hips' gains.
"""

import warnings

import mujoco
import numpy as np

from benchmarks.control import trials
from benchmarks.results import Outcome

CASE = "Bipeds that walk, turn and take a push with `costs.walking`"
SPEED, TURN, PUSH = 0.4, 0.5, 0.3  # [m/s], [rad/s], [m/s]
WALKING, TURNING, RECOVERING = 20.0, 3.0, 3.0  # [s]
SECONDS = WALKING + TURNING + RECOVERING
TOLERANCE = 0.15
_STARTING, _SETTLING = 2.0, 0.7  # [s] that are left out of a mean
_FALLEN_TILT, _FALLEN_HEIGHT = 0.6, 0.7  # [rad]; a share of the height at the start


def episode(controller, system, model, seed):
    """The whole course, unless a fall ends it early."""
    from kinegrad import costs

    data, rng = mujoco.MjData(model), np.random.default_rng(seed)
    if model.nkey:
        mujoco.mj_resetDataKeyframe(model, data, 0)
    data.qvel = rng.normal(0, 0.03, model.nv)
    lowest = _FALLEN_HEIGHT * data.qpos[2]
    turns = {0.0: 0.0, WALKING: TURN}
    push_time = WALKING + TURNING + rng.uniform(0, 0.7)
    angle = 2 * np.pi * (seed + rng.uniform()) / len(trials.SEEDS)

    def steer(data):
        if data.qpos[2] < lowest or 1 - 2 * np.sum(data.qpos[4:6] ** 2) < np.cos(_FALLEN_TILT):
            return False
        if abs(data.time - push_time) < trials.PERIOD / 2:
            data.qvel[:2] += PUSH * np.array([np.cos(angle), np.sin(angle)])
        for start, turn in turns.items():
            if abs(data.time - start) < trials.PERIOD / 2:
                return {"cost": costs.walking(system, (SPEED, 0.0), turn)}
        return None

    return trials.run(controller, system, model, data, SECONDS, event=steer, timed=True)


def mean_rates(run, start, end):
    """The base's speeds forward and to the left, and its rate of turn. NaN after a fall."""
    if run.time[-1] < end - trials.PERIOD:
        return np.full(3, np.nan)
    w, x, y, z = run.qpos[:, 3:7].T
    yaw = np.unwrap(np.arctan2(2 * (w * z + x * y), 1 - 2 * (y**2 + z**2)))
    travel = np.diff(run.qpos[:, :2] @ [1, 1j]) * np.exp(-1j * yaw[1:])
    rates = np.column_stack([travel.real, travel.imag, np.diff(yaw)]) / np.diff(run.time)[:, None]
    time = run.time[1:]
    # A Hann window keeps the sway of an unfinished step out of the mean.
    window = np.sin(np.pi * np.clip((time - start) / (end - start), 0, 1)) ** 2
    return np.average(rates, 0, window)


def _span(values):
    if np.isnan(values).all():
        return ""
    ends = dict.fromkeys(f"{end:.3f}" for end in (np.nanmin(values), np.nanmax(values)))
    return " to ".join(ends)


def _course(name, model, seeds):
    import kinegrad as kg
    from kinegrad import costs, mpc

    system = kg.load(model)
    with warnings.catch_warnings(action="ignore", category=kg.KinegradWarning):
        controller = mpc.Controller(system, cost=costs.walking(system))
    runs = [episode(controller, system, model, seed) for seed in seeds]
    speeds = np.array([mean_rates(run, _STARTING, WALKING)[0] for run in runs])
    turns = np.array([mean_rates(run, WALKING + _SETTLING, WALKING + TURNING)[2] for run in runs])
    upright = sum(run.time[-1] > SECONDS - trials.PERIOD for run in runs)
    cells, fell = {"No fall": f"{upright} of {len(runs)}"}, bool(upright < len(runs))
    cells |= {f"For {SPEED} m/s": _span(speeds), f"For {TURN} rad/s": _span(turns)}
    strayed = np.abs(np.array([speeds / SPEED, turns / TURN]) - 1).max() > TOLERANCE
    calls, too_slow = trials.call_figures(runs)
    return Outcome(CASE, name, cells | calls, fell or bool(strayed) or too_slow)


def run(path, seeds=trials.SEEDS):
    name, model = path.parent.name, mujoco.MjModel.from_xml_path(str(path))
    yield _course(name, model, seeds)
    if name == "berkeley_humanoid":
        for side in ("LL", "LR"):
            knee, hip = (model.actuator(f"{side}_{joint}") for joint in ("KFE", "HFE"))
            knee.gainprm, knee.biasprm = hip.gainprm, hip.biasprm
        yield _course(f"{name}, with its hips' gains at the knees", model, seeds)
