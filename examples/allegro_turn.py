"""The Allegro hand turns the object on its palm by 90 degrees. No motion of the fingers is given.

python examples/allegro_turn.py mujoco_menagerie/wonik_allegro/scene.xml
"""

import bench_top
import mujoco
import numpy as np
import plant

import kinegrad as kg
from kinegrad import costs, mpc

FINGERS = range(16)  # their joints
TIPS = ["ff_tip", "mf_tip", "rf_tip", "th_tip"]
OPEN = [0, 0.5, 0.5, 0.5] * 3 + [0.8, 0.4, 0.5, 0.5]
CURLED = [0, 0.8, 1.2, 1.0] * 3 + [1.0, 0.5, 0.9, 0.9]
HEIGHT, TURN = 0.031, np.pi / 2  # [m] of the object at rest, [rad]
TIMES = [0.4, 1.4]  # the fingers touch, the turn ends


def servo_error(sys, state, ctrl, _):
    """It is proportional to the force. A hard squeeze would shoot the object out."""
    return ctrl - state.qpos[sys.actuator_trnid[:, 0]]


def turn_cost(angle):
    turn = costs.reference(TIMES, bench_top.yaw_quaternion(angle + np.array([0, TURN])))
    place = costs.reference(TIMES, [[0, 0, HEIGHT], [-0.02, 0, HEIGHT]])
    # Contact has no gradient from afar, so the tips are drawn a little way into the object.
    gap = costs.reference([0, TIMES[0]], [0.05, -0.004])
    return (
        costs.orientation("object", turn, 10.0)
        + costs.reach("object", place, 3000.0)
        + costs.velocity("object", weight=10.0)
        + costs.angular_velocity("object", weight=0.03)
        + sum(costs.distance(tip, "object", gap, 4e4) for tip in TIPS)
        + costs.posture(CURLED, 0.01, joints=FINGERS)
        + costs.residual(servo_error, weight=6.0)
    )


def build(path):
    sys = kg.load(path)
    return sys, mpc.Controller(sys, cost=turn_cost(0.0))


def trial(path, sys, controller, seed):
    rng, model = np.random.default_rng(seed), mujoco.MjModel.from_xml_path(str(path))
    x, y, angle = np.array([-0.01, 0, 0]) + rng.uniform(-1, 1, 3) * [0.005, 0.005, 0.2]
    data = plant.start(model, rng, [*OPEN, x, y, HEIGHT, *bench_top.yaw_quaternion(angle)])
    run = plant.run(controller, sys, model, data, TIMES[-1] + 1.6, cost=turn_cost(angle))

    # The error is the largest in the last 0.2 s, so that the object cannot merely swing through.
    cosines = np.abs(run.states.qpos[-20:, 19:] @ bench_top.yaw_quaternion(angle + TURN))
    figures = {
        "final error [rad]": 2 * np.arccos(min(cosines.min(), 1.0)),
        "height [m]": data.qpos[18],
    }
    error, height = figures.values()
    return error < 0.2 and height > 0, figures, run


if __name__ == "__main__":
    plant.main(__doc__, build, trial)
