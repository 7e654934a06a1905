"""Logs that C MuJoCo makes, with known parameters."""

import mujoco
import numpy as np

from kinegrad import sysid

TWO_LINKS = """<mujoco><option timestep="0.004" integrator="implicitfast"/><worldbody>
  <body name="upper"><joint name="shoulder" axis="0 1 0" damping="0.2" armature="0.02"/>
    <geom type="capsule" fromto="0 0 0 0 0 -.4" size=".02" mass="1" contype="0"/>
    <body name="lower" pos="0 0 -.4"><joint name="elbow" axis="0 1 0" damping="0.1"/>
      <geom type="capsule" fromto="0 0 0 0 0 -.3" size=".02" mass="0.5" contype="0"/>
      <site name="imu" pos="0 0 -.2"/></body></body></worldbody>
  <actuator><motor joint="shoulder"/><motor joint="elbow"/></actuator>
  <sensor><gyro name="gyro" site="imu"/><accelerometer name="accel" site="imu"/>
    <framequat name="attitude" objtype="site" objname="imu"/>
    <jointpos name="encoder" joint="shoulder"/></sensor></mujoco>"""


def two_links():
    return mujoco.MjModel.from_xml_string(TWO_LINKS)


def waves(time):
    return np.c_[
        np.sin(3 * time) + np.sin(7.1 * time), 0.3 * np.cos(5 * time) + 0.2 * np.sin(13 * time)
    ]


def record(m, ctrls, qpos=None, qvel=0.0):
    """The positions, velocities and readings before each step."""
    d, rows = mujoco.MjData(m), []
    d.qpos, d.qvel = d.qpos if qpos is None else qpos, qvel
    for d.ctrl in ctrls:
        before = d.qpos.copy(), d.qvel.copy()
        mujoco.mj_step(m, d)
        rows.append((*before, d.sensordata.copy()))
    return [np.array(x) for x in zip(*rows, strict=True)]


def swinging(seconds=4.0, noise=0.0, seed=0):
    m, rng = two_links(), np.random.default_rng(seed)
    time = np.arange(0, seconds, m.opt.timestep)
    qpos, qvel, _ = record(m, waves(time))
    qpos, qvel = (
        x + scale * noise * rng.normal(size=x.shape) for x, scale in ((qpos, 1), (qvel, 10))
    )
    return sysid.Log(time, qpos, qvel, waves(time))
