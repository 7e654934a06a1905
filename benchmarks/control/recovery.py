"""`mpc.Controller(sys)` brings each robot back to its goal, with C MuJoCo as the plant.

A robot with a fixed base starts with each actuated joint up to 0.25 rad off. One with a floating
base starts at its goal, and is then pushed to 0.3 m/s in a horizontal direction. It has returned if
it stays within `TOLERANCES` for the last 0.2 s.

The closed-loop cost is the default running cost of the release, summed over the seeds on which the
release returns. Its runs repeat exactly, so their costs are stored. To measure them again:

python -m benchmarks.control.recovery mujoco_menagerie
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import mujoco
import numpy as np

from benchmarks import host, results
from benchmarks.control import first_control, trials
from benchmarks.results import RELEASE, Outcome, Refusal

CASE = "Returning to the goal with `mpc.Controller(sys)`"
STORED = results.FOLDER / "release_recovery.json"
OFFSET = 0.25  # [rad], or this share of a slide's range
PUSH, PUSH_TIME = 0.3, 0.2  # [m/s], [s]
SECONDS = {"fixed": 1.0, "floating": 2.0}
# For the actuated hinges [rad] and slides [m], and a floating base's place [m] and turn [rad].
TOLERANCES = {"fixed": (0.05, 0.005), "floating": (0.1, 0.005), "base": (0.05, 0.1)}
MAX_COST_RATIO = 1.1
_SETTLED = 0.2  # [s]
_FALLEN = 1.0  # [rad] by which the base has turned when an episode is given up
# Models that have no keyframe, and whose `qpos0` is no pose to stand in: straight legs, or a metre
# above the floor. These joint angles are set down on the floor.
_POSES = {"anybotics_anymal_c": [0, 0.6, -0.9] * 2 + [0, -0.6, 0.9] * 2, "pal_tiago": 0.0}
_JOINT, _ROW = mujoco.mjtJoint, mujoco.mjtConstraint


def _at(model, qpos):
    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_forward(model, data)
    return data


def _dense(values, counts, starts, columns, width):
    matrix = np.zeros((len(counts), width))
    mujoco.mju_sparse2dense(matrix, values, counts, starts, columns)
    return matrix


def _depth(data):
    return -data.contact.dist.min(initial=0.0)


class Scenario:
    """A robot's goal, its disturbances, and the scores of an episode. It uses only MuJoCo."""

    def __init__(self, path):
        self.model = m = mujoco.MjModel.from_xml_path(str(path))
        names = [m.key(k).name for k in range(m.nkey)]
        self.goal = np.array(m.key("goal" if "goal" in names else 0).qpos if names else m.qpos0)
        self.gives_goal = path.parent.name in _POSES
        if self.gives_goal:
            self.goal[7:] = _POSES[path.parent.name]
            self._set_down()

        d = _at(m, self.goal)
        moment = _dense(d.actuator_moment, d.moment_rownnz, d.moment_rowadr, d.moment_colind, m.nv)
        actuated = np.unique(m.dof_jntid[moment.any(0)])
        robots = m.body_rootid[m.jnt_bodyid[actuated]]
        free = np.flatnonzero(m.jnt_type == _JOINT.mjJNT_FREE)
        self.bases = free[np.isin(m.jnt_bodyid[free], robots)]
        self.kind = "floating" if len(self.bases) else "fixed"
        self.joints = actuated[m.jnt_type[actuated] >= int(_JOINT.mjJNT_SLIDE)]
        self.limited = np.flatnonzero(m.jnt_limited & (m.jnt_type >= int(_JOINT.mjJNT_SLIDE)))

        self.reachable = self.goal.copy()  # a goal may lie beyond a joint's range
        limited = m.jnt_qposadr[self.limited]
        self.reachable[limited] = np.clip(self.goal[limited], *m.jnt_range[self.limited].T)

    def _set_down(self):
        m, d = self.model, _at(self.model, self.goal)
        solid = np.flatnonzero((m.geom_bodyid > 0) & (m.geom_contype | m.geom_conaffinity > 0))
        floor = m.geom("floor").id
        self.goal[2] -= min(mujoco.mj_geomDistance(m, d, floor, g, 10.0, None) for g in solid)

    def _assembled(self, qpos):
        """The nearest pose that obeys the equalities and the limits, by Gauss-Newton steps."""
        m = self.model
        for _ in range(30):
            d = _at(m, qpos)
            rows = np.isin(d.efc_type, [int(_ROW.mjCNSTR_EQUALITY), int(_ROW.mjCNSTR_LIMIT_JOINT)])
            if np.abs(d.efc_pos[rows]).max(initial=0.0) < 1e-9:
                break
            jacobian = d.efc_J
            if mujoco.mj_isSparse(m):
                jacobian = _dense(d.efc_J, d.efc_J_rownnz, d.efc_J_rowadr, d.efc_J_colind, m.nv)
            step = np.linalg.lstsq(jacobian.reshape(-1, m.nv)[rows], -d.efc_pos[rows], 1e-6)[0]
            mujoco.mj_integratePos(m, qpos, step, 1.0)
        return qpos

    def _displaced(self, rng):
        """A pose in which nothing overlaps more than it does at the goal."""
        m, joints = self.model, self.joints
        low, high = np.where(m.jnt_limited[joints], m.jnt_range[joints].T, [[-np.inf], [np.inf]])
        is_slide = m.jnt_type[joints] == _JOINT.mjJNT_SLIDE
        offset = OFFSET * np.where(is_slide, np.minimum(high - low, 1.0), 1.0)
        middle, allowed = self.reachable[m.jnt_qposadr[joints]], _depth(_at(m, self.goal)) + 1e-4
        while True:
            qpos = self.reachable.copy()
            qpos[m.jnt_qposadr[joints]] = rng.uniform(
                np.maximum(middle - offset, low), np.minimum(middle + offset, high)
            )
            if _depth(_at(m, self._assembled(qpos))) <= allowed:
                return qpos

    def episode(self, controller, system, seed, timed=False):
        m, rng = self.model, np.random.default_rng(seed)
        data = _at(m, self._displaced(rng) if self.kind == "fixed" else self.reachable)
        angle = rng.uniform(0, 2 * np.pi)

        def push_and_watch(data):
            error = self.errors([data.qpos], self.goal)[0]
            for dof in m.jnt_dofadr[self.bases]:
                if abs(data.time - PUSH_TIME) < trials.PERIOD / 2:
                    data.qvel[dof : dof + 2] += PUSH * np.array([np.cos(angle), np.sin(angle)])
                if np.linalg.norm(error[dof + 3 : dof + 6]) > _FALLEN:
                    return False
            return None

        seconds = SECONDS[self.kind]
        return trials.run(controller, system, m, data, seconds, event=push_and_watch, timed=timed)

    def errors(self, positions, goal):
        errors = np.zeros((len(positions), self.model.nv))
        for error, qpos in zip(errors, positions, strict=True):
            mujoco.mj_differentiatePos(self.model, error, 1.0, goal, qpos)
        return errors

    def miss(self, episode):
        """The largest error at the end, as a multiple of its tolerance."""
        m, end = self.model, SECONDS[self.kind]
        if episode.time[-1] < end - trials.PERIOD:
            return np.inf
        errors = self.errors(episode.qpos[episode.time >= end - _SETTLED], self.reachable)
        hinge, slide = TOLERANCES[self.kind]
        tolerance = np.where(m.jnt_type[self.joints] == _JOINT.mjJNT_SLIDE, slide, hinge)
        misses = [np.abs(errors[:, m.jnt_dofadr[self.joints]]) / tolerance]
        for dof in m.jnt_dofadr[self.bases]:
            place_and_turn = np.linalg.norm(errors[:, dof : dof + 6].reshape(-1, 2, 3), axis=-1)
            misses.append(place_and_turn / TOLERANCES["base"])
        return float(np.concatenate(misses, 1).max())

    def cost(self, episode, weights):
        """The integral of the release's running cost, with the `weights` that it derived."""
        m = self.model
        low, high = m.jnt_range[self.limited].T
        goal, position = (q[..., m.jnt_qposadr[self.limited]] for q in (self.goal, episode.qpos))
        margin = 0.1 * (high - low)
        clear = np.clip(position, np.minimum(low + margin, goal), np.maximum(high - margin, goal))
        squares = (
            np.sum(self.errors(episode.qpos, self.goal) ** 2)
            + weights["velocity"] * np.sum(episode.qvel**2)
            + np.sum(weights["effort"] * (episode.ctrl - weights["holding_control"]) ** 2)
            + 1e4 * np.sum((position - clear) ** 2)
        )
        return float(squares / 2 * np.diff(episode.time).mean())


def _episodes(scenario, system, timed=False):
    from kinegrad import mpc

    goal = {"goal": system.state(qpos=scenario.goal)} if scenario.gives_goal else {}
    controller = mpc.Controller(system, **goal)
    return controller, [scenario.episode(controller, system, seed, timed) for seed in trials.SEEDS]


def run(path):
    import kinegrad as kg

    name = path.parent.name
    try:
        system = kg.load(path)
    except kg.UnsupportedError as refusal:
        yield Refusal(name, str(refusal))
        return
    scenario = Scenario(path)
    episodes = _episodes(scenario, system, timed=True)[1]
    returned = sum(scenario.miss(episode) <= 1 for episode in episodes)
    release = json.loads(STORED.read_text()).get(name)
    theirs = release["costs"] if release else [None] * len(episodes)
    pairs = [(e, cost) for e, cost in zip(episodes, theirs, strict=True) if cost is not None]
    ratio = None
    if pairs:
        ratio = sum(scenario.cost(e, release) for e, _ in pairs) / sum(cost for _, cost in pairs)
    calls, too_slow = trials.call_figures(episodes)
    cells = {
        "Returns": f"{returned} of {len(episodes)}",
        f"`{RELEASE}` returns": f"{len(pairs)} of {len(episodes)}" if release else "",
        f"Cost over that of `{RELEASE}`": f"{ratio:.2f}" if pairs else "",
    }
    missed = returned < len(episodes) or too_slow or bool(pairs and ratio > MAX_COST_RATIO)
    yield Outcome(CASE, name, cells | calls, missed)


def _print_release_row(path):
    """This runs under the release. A cost is None where the robot has not returned."""
    import jax

    import kinegrad as kg
    from kinegrad.dynamics.statics import hold_and_response

    jax.config.update("jax_enable_x64", True)
    try:
        system = kg.load(path)
    except kg.UnsupportedError:
        print("null")
        return
    scenario = Scenario(Path(path))
    controller, episodes = _episodes(scenario, system)
    duration = min(len(controller.plan.controls) * float(controller.plan.dt), 1.0)
    goal = system.state(qpos=scenario.goal)
    hold, response = hold_and_response(system, goal, jax.numpy.asarray(duration))
    weights = {
        "velocity": 1e-2 * duration**2,
        "effort": (5e-4 * response**2).tolist(),
        "holding_control": hold.tolist(),
    }
    costs = [scenario.cost(e, weights) if scenario.miss(e) <= 1 else None for e in episodes]
    print(json.dumps({"costs": costs} | weights))


def _release_row(path):
    code = f"import sys, {__spec__.name} as suite; suite._print_release_row(sys.argv[1])"
    with tempfile.TemporaryDirectory() as cache:
        variables = {
            "PYTHONPATH": os.pathsep.join([first_control.release().name, str(host.ROOT)]),
            "KINEGRAD_CACHE_DIR": cache,
        }
        command = [sys.executable, "-P", "-c", code, path]
        printed = subprocess.check_output(command, env=os.environ | variables, text=True)
    return json.loads(printed.splitlines()[-1])


def store(rows):
    lines = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in sorted(rows.items()) if row)
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=f"Measure and store the costs of {RELEASE}.")
    parser.add_argument("menagerie", type=Path, help="a folder laid out like MuJoCo Menagerie")
    parser.add_argument("--models", nargs="+", help="robots' folders; by default, all")
    args, rows = parser.parse_args(), json.loads(STORED.read_text())
    for name in args.models or sorted(p.parent.name for p in args.menagerie.glob("*/scene.xml")):
        rows[name] = _release_row(args.menagerie / name / "scene.xml")
        store(rows)


if __name__ == "__main__":
    main()
