"""Go2 trots under MPC, which sees only a noisy IMU and noisy joint encoders, through an EKF.

python examples/go2_estimation.py mujoco_menagerie/unitree_go2/scene.xml
"""

import time

import go2_trot
import jax
import mujoco
import numpy as np
import plant

import kinegrad as kg
from kinegrad import costs, filters, mpc, sysid

GYRO, ACCELEROMETER, ENCODER, GYRO_BIAS = 0.02, 0.3, 0.002, 0.01  # standard deviations, in SI units


def with_sensors(path):
    spec, kinds, objects = mujoco.MjSpec.from_file(str(path)), mujoco.mjtSensor, mujoco.mjtObj
    imu = {"objtype": objects.mjOBJ_SITE, "objname": "imu"}
    spec.add_sensor(name="gyro", type=kinds.mjSENS_GYRO, noise=GYRO, **imu)
    spec.add_sensor(name="accel", type=kinds.mjSENS_ACCELEROMETER, noise=ACCELEROMETER, **imu)
    for joint in spec.joints[1:]:
        target = {"objtype": objects.mjOBJ_JOINT, "objname": joint.name}
        spec.add_sensor(name=joint.name, type=kinds.mjSENS_JOINTPOS, noise=ENCODER, **target)
    return spec


def build(path):
    sys = kg.load(with_sensors(path), collisions="world").replace(timestep=0.01)
    return sys, mpc.Controller(sys, cost=costs.walking(sys, (go2_trot.SPEED, 0.0)))


def estimator(sys):
    """Impacts fall between the model's steps, so the filter assumes a noisier accelerometer."""
    process_noise = {"qpos": 0.005, "qvel": np.r_[[0.3] * 3, [1.0] * 3, [10.0] * 12]}
    options = {"process_noise": process_noise, "noise": {"accel": 3.0}, "outliers": 3.0}
    return filters.EKF(sys, params=[sysid.bias("gyro", prior=GYRO_BIAS)], **options)


def trial(path, sys, controller, seed):
    rng, model, ekf = (
        np.random.default_rng(seed),
        with_sensors(path).compile(),
        estimator(sys),
    )
    data, belief = plant.start(model, rng, "home"), ekf.start(sys.state("home"), std=0.02)
    noise, bias = model.sensor_noise.repeat(model.sensor_dim), np.zeros(model.nsensordata)
    bias[:3], push = rng.normal(0, GYRO_BIAS, 3), (rng.uniform(2, 6), rng.uniform(-50, 50))
    states, errors, call_seconds = [], [], []
    controller.reset()
    for k in range(round(10 / ekf.dt)):
        began = time.perf_counter()
        data.ctrl = controller.feedback(belief.state) if k % 2 else controller(belief.state)
        call_seconds += [time.perf_counter() - began] * (1 - k % 2)
        data.body("base").xfrc_applied[1] = push[1] * (0 <= data.time - push[0] < 0.1)
        mujoco.mj_step(model, data, round(ekf.dt / model.opt.timestep))
        mujoco.mj_forward(model, data)
        belief = ekf.step(belief, data.ctrl, rng.normal(data.sensordata + bias, noise))
        states.append(kg.State.from_mujoco(sys, data))
        errors.append(np.linalg.norm(belief.state.qvel[:3] - data.qvel[:3]))

    run = plant.ClosedLoopRun(jax.tree.map(lambda *x: np.stack(x), *states), np.array(call_seconds))
    first = run.states[-200]
    figures = {
        "speed [m/s]": np.linalg.norm(data.qpos[:2] - first.qpos[:2]) / (data.time - first.time),
        "lowest height [m]": run.states.qpos[:, 2].min(),
        "largest tilt [rad]": plant.tilt(sys, run.states, "base").max(),
        "error of velocity [m/s]": np.sqrt(np.mean(np.square(errors))),
    }
    speed, height, tilt, _ = figures.values()
    return abs(speed / go2_trot.SPEED - 1) < 0.1 and height > 0.2 and tilt < 0.3, figures, run


if __name__ == "__main__":
    plant.main(__doc__, build, trial)
