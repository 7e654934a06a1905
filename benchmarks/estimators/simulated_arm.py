"""A seven-joint arm with an unknown payload and friction, and a sliding box, in C MuJoCo."""

import mujoco
import numpy as np

import kinegrad as kg
from kinegrad import sysid

TIMESTEP, NOISE = 0.002, {"qpos": 1e-4, "qvel": 0.01}  # [s]; [rad] and [rad/s]
PAYLOAD = 1.5  # [kg]
FRICTION = np.array([2.0, 2.4, 1.6, 1.5, 0.7, 0.6, 0.4])  # [N m]
DAMPING = np.array([1.2, 1.0, 0.9, 0.8, 0.4, 0.4, 0.3])  # [N m s]
PAYLOAD_AND_FRICTION = [sysid.inertia("payload"), "dof_frictionloss", "dof_damping"]


def arm_spec(true):
    """The guess has a third of the payload, in the wrong place, and one friction everywhere."""
    spec = mujoco.MjSpec.from_file(str(kg.builtin_models()["arm"]))
    spec.option.timestep = TIMESTEP
    payload = spec.body("link7").add_body(name="payload", pos=[0, 0, 0.1])
    shape = {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": [0.04, 0.06, 0.03]}
    payload.add_geom(
        **shape, mass=PAYLOAD if true else 0.5, pos=np.multiply(true, [0.02, -0.03, 0.04])
    )
    for joint, friction, damping in zip(spec.joints, FRICTION, DAMPING, strict=True):
        joint.frictionloss, joint.damping[0] = (friction, damping) if true else (1.0, 0.5)
    return spec


def follow(model, reference):
    """The log without noise, as a PD controller with feed-forward tracks the reference."""
    data, rows = mujoco.MjData(model), []
    data.qpos, stiffness = reference.qpos[0], np.array([400, 400, 200, 200, 60, 60, 40])
    for qpos, qvel, torque in zip(reference.qpos, reference.qvel, reference.torque, strict=True):
        feedback = stiffness * (qpos - data.qpos + 0.05 * (qvel - data.qvel))
        data.ctrl = np.clip(torque + feedback, *model.actuator_ctrlrange.T)
        rows.append((data.qpos.copy(), data.qvel.copy(), data.ctrl.copy()))
        mujoco.mj_step(model, data)
    return sysid.Log(reference.time, *map(np.array, zip(*rows, strict=True)))


def noisy(log, seed, noise=NOISE):
    rng = np.random.default_rng(seed)
    measured = {k: rng.normal(getattr(log, k), deviation) for k, deviation in noise.items()}
    return sysid.Log(log.time, **measured, ctrl=log.ctrl)


def payload_and_friction(fit):
    """The payload's mass, then each joint's dry and viscous friction: values, errors, truth."""
    names = ("body_mass[payload]", "dof_frictionloss", "dof_damping")
    estimates = (np.hstack([each[name] for name in names]) for each in (fit.values, fit.std))
    return *estimates, np.r_[PAYLOAD, FRICTION, DAMPING]


def box(friction, cone="pyramidal"):
    return mujoco.MjModel.from_xml_string(f"""<mujoco><option cone="{cone}"/><worldbody>
      <geom type="plane" size="0 0 1" friction="0.01"/><body pos="0 0 0.03"><freejoint/>
      <geom name="box" type="box" size="0.1 0.08 0.03" mass="1" friction="{friction}"/>
      </body></worldbody></mujoco>""")


def throws(friction, count=4, cone="pyramidal", seed=0):
    """Logs of a box that is sent sliding and spinning, as a camera sees it at 250 Hz."""
    model, rng, logs = box(friction, cone), np.random.default_rng(seed), []
    for _ in range(count):
        data, poses = mujoco.MjData(model), []
        mujoco.mj_step(model, data, 100)
        data.qvel[[0, 1, 5]] = rng.uniform([1, -1, -3], [2, 1, 3])
        for _ in range(200):
            poses.append(data.qpos.copy())
            mujoco.mj_step(model, data, 2)
        logs.append(sysid.Log(0.004 * np.arange(200), poses))
    return logs


def fit_box(logs, seed, cone="pyramidal"):
    """From a friction of 0.6, with 0.5 mm and 1 mrad of noise."""
    measured = [noisy(log, (seed, k), {"qpos": 5e-4}) for k, log in enumerate(logs)]
    return sysid.fit(
        kg.load(box(0.6, cone)), measured, [sysid.param("geom_friction", "box", columns=0)]
    )
