"""Quadrupeds follow commands under `costs.walking` and a default controller, on C MuJoCo.

Each episode gives the commands one after another, with no ramp. A speed is the base's mean after
the first second of its command, and its error is that of the whole vector, in which a rate of turn
counts as the speed of the feet.
"""

import mujoco
import numpy as np

from benchmarks.control import trials
from benchmarks.results import Outcome

CASE = "Quadrupeds that follow commands with `costs.walking`"
# Forward and to the left [m/s], and the rate of turn [rad/s].
COMMANDS = {
    "0.5 m/s": (0.5, 0.0, 0.0),
    "Reversal to -0.5 m/s": (-0.5, 0.0, 0.0),
    "Sidestep of 0.3 m/s": (0.0, 0.3, 0.0),
    "1 rad/s": (0.0, 0.0, 1.0),
}
SECONDS, SETTLING = 3.0, 1.0  # for each command
TOLERANCE = 0.15
_FALLEN_TILT, _FALLEN_HEIGHT = 0.6, 0.5  # [rad]; a share of the height at the start
_POSES = {"anybotics_anymal_c": [0, 0.6, -0.9] * 2 + [0, -0.6, 0.9] * 2}  # it has no keyframe


def _start(model, pose, rng):
    """Standing on the floor, facing any way, with noise on the joints and all velocities."""
    data, yaw = mujoco.MjData(model), rng.uniform(-np.pi, np.pi)
    data.qpos[3:7] = np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)
    data.qpos[7:] = rng.normal(model.key(0).qpos[7:] if pose is None else pose, 0.03)
    data.qvel = rng.normal(0, 0.03, model.nv)
    mujoco.mj_forward(model, data)
    solid = np.flatnonzero((model.geom_bodyid > 0) & (model.geom_contype > 0))
    floor = model.geom("floor").id
    data.qpos[2] -= min(mujoco.mj_geomDistance(model, data, floor, g, 10.0, None) for g in solid)
    return data


def episode(controller, system, model, pose, seed):
    """The episode, which a fall ends early, and the mean speeds under each command that it ends."""
    from kinegrad import costs

    data, commands = _start(model, pose, np.random.default_rng(seed)), [*COMMANDS.values()]
    lowest = _FALLEN_HEIGHT * data.qpos[2]

    def steer(data):
        if data.qpos[2] < lowest or 1 - 2 * np.sum(data.qpos[4:6] ** 2) < np.cos(_FALLEN_TILT):
            return False
        index, elapsed = divmod(data.time + trials.PERIOD / 2, SECONDS)
        if elapsed > trials.PERIOD:
            return None
        *velocity, turn = commands[int(index)]
        return {"cost": costs.walking(system, velocity, turn, pose=pose)}

    seconds = SECONDS * len(commands)
    run = trials.run(controller, system, model, data, seconds, event=steer, timed=True)
    w, x, y, z = run.qpos[:, 3:7].T
    yaw = np.unwrap(np.arctan2(2 * (w * z + x * y), 1 - 2 * (y**2 + z**2)))
    travel = np.diff(run.qpos[:, :2] @ [1, 1j]) * np.exp(-1j * yaw[1:])
    rates = np.column_stack([travel.real, travel.imag, np.diff(yaw)]) / np.diff(run.time)[:, None]
    index, elapsed = np.divmod(run.time[1:], SECONDS)
    ended = range(int((run.time[-1] + trials.PERIOD) / SECONDS))
    return run, [rates[(index == k) & (elapsed > SETTLING)].mean(0) for k in ended]


def _row(speeds, radius):
    """The cells for the worst error of each command, and whether a target is missed."""
    upright = sum(len(each) == len(COMMANDS) for each in speeds)
    cells, scale = {"No fall": f"{upright} of {len(speeds)}"}, np.array([1, 1, radius])
    worst = 0.0
    for k, (heading, command) in enumerate(COMMANDS.items()):
        errors = [np.linalg.norm(scale * (each[k] - command)) for each in speeds if k < len(each)]
        error = max(errors, default=np.nan) / np.linalg.norm(scale * command)
        cells[heading], worst = f"{error:.1%}" if errors else "", max(worst, error)
    return cells, bool(upright < len(speeds) or worst > TOLERANCE)


def run(path, seeds=trials.SEEDS):
    import kinegrad as kg
    from kinegrad import costs, mpc
    from kinegrad.dynamics.legged.stances import standing_legs

    name, model = path.parent.name, mujoco.MjModel.from_xml_path(str(path))
    system, pose = kg.load(path), _POSES.get(name)
    cost = costs.walking(system, pose=pose)
    radius = np.linalg.norm(standing_legs(system, pose).stance[:, :2], axis=1).mean()

    controller = mpc.Controller(system, cost=cost)
    runs = [episode(controller, system, model, pose, seed) for seed in seeds]
    cells, missed = _row([speeds for _, speeds in runs], radius)
    calls, too_slow = trials.call_figures([each for each, _ in runs])
    yield Outcome(CASE, name, cells | calls, missed or too_slow)
