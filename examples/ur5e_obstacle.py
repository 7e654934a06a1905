"""The UR5e reaches round a ball, keeping every link clear of it and every joint below its speed.

python examples/ur5e_obstacle.py mujoco_menagerie/universal_robots_ur5e/ur5e.xml
"""

import mujoco
import numpy as np
import plant

import kinegrad as kg
from kinegrad import constraints, costs, mpc

TOOL, TARGET = "attachment_site", np.array([-0.15, 0.5, 0.4])
CENTER, RADIUS, SPEED = np.array([0.22, 0.42, 0.36]), 0.16, 1.0  # [m], [m], [rad/s]


def build(path):
    sys = kg.load(path, collisions="none")
    home = sys.state("home")
    cost = (
        costs.reach(TOOL, TARGET, 100.0)
        + costs.posture(home, 0.01)
        + costs.joint_velocity(2.0)
        + costs.control_rate(3000.0)  # keeps the stiff servos clear of their force limits
    )
    limits = [
        constraints.clearance(CENTER, RADIUS),
        constraints.speed_bounds(SPEED),
        constraints.joint_bounds(),
    ]
    budget = {"max_iterations": 30, "first_iterations": 100}
    return sys, mpc.Controller(sys, horizon=50, cost=cost, constraints=limits, **budget)


def depths(path, states):
    """How far [m] the arm is inside the ball at each state, as MuJoCo measures it."""
    spec = mujoco.MjSpec.from_file(str(path))
    spec.worldbody.add_geom(name="ball", pos=CENTER, size=[RADIUS, 0, 0])
    model = spec.compile()
    data, ball = mujoco.MjData(model), model.geom("ball").id
    links = [g for g in range(model.ngeom) if model.geom_bodyid[g] and model.geom_contype[g]]
    for data.qpos in states.qpos:
        mujoco.mj_kinematics(model, data)
        yield -min(mujoco.mj_geomDistance(model, data, ball, g, 1.0, None) for g in links)


def trial(path, sys, controller, seed):
    model = mujoco.MjModel.from_xml_path(str(path))
    data = plant.start(model, np.random.default_rng(seed), "home", noise=0.05)
    run = plant.run(controller, sys, model, data, 4.0)

    figures = {
        "depth in the ball [m]": max(depths(path, run.states)),
        "excess speed [rad/s]": np.abs(run.states.qvel).max() - SPEED,
        "beyond a range [rad]": (np.abs(run.states.qpos) - model.jnt_range[:, 1]).max(),
        "final distance [m]": np.linalg.norm(kg.site_position(sys, run.states[-1], TOOL) - TARGET),
    }
    *violations, distance = figures.values()
    was_in_the_way = violations[0] > -5e-3
    return was_in_the_way and max(violations) <= 1e-3 and distance < 0.01, figures, run


if __name__ == "__main__":
    plant.main(__doc__, build, trial)
