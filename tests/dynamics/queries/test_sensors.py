"""Sensors against MuJoCo's `sensordata`."""

import jax
import mujoco
import numpy as np
import pytest
from oracle import exact
from random_models import tag

import kinegrad as kg
from kinegrad.dynamics.model.enums import Disable, Sensor

FRAMES = ("pos", "quat", "xaxis", "yaxis", "zaxis", "linvel", "angvel")
OBJECTS = {"body": "hand", "xbody": "hand", "geom": "palm", "site": "imu"}
SHAPES = {"sphere": ".05", "capsule": ".03 .08", "ellipsoid": ".04 .09 .05"}
SHAPES |= {"cylinder": ".06 .03", "box": ".08 .03 .05"}


def scene():
    sensors = [f'<{kind} site="imu"/>' for kind in ("gyro", "accelerometer", "velocimeter")]
    for kind, name in OBJECTS.items():
        own = f'objtype="{kind}" objname="{name}"'
        sensors += [f"<frame{x} {own}/>" for x in (*FRAMES, "linacc", "angacc")]
        sensors += [f'<frame{x} {own} reftype="{kind}" refname="base"/>' for x in FRAMES]
    sensors += [f'<touch site="{shape}"/>' for shape in (*SHAPES, "ground")]
    sites = (
        f'<site name="{kind}" type="{kind}" size="{size}" pos=".1 .05 -.03" euler="20 40 0"/>'
        for kind, size in SHAPES.items()
    )
    xml = f"""<mujoco><option integrator="implicitfast"/>
      <default><geom contype="0"/></default><worldbody><geom type="plane" size="0 0 1" contype="1"/>
      <site name="ground" type="box" size=".2 .2 .01"/>
      <body name="base" pos="0 0 .1"><freejoint/><site name="base" euler="5 0 70"/>{"".join(sites)}
        <geom name="base" type="box" size=".1 .08 .05" pos=".01 0 0" euler="0 0 10"/>
        <body pos="0 0 .2"><joint name="hinge" axis="0 1 0" damping="1" actuatorfrcrange="-1 1"/>
          <joint name="slide" type="slide" stiffness="300"/><geom size=".04" pos=".1 0 0"/>
          <body name="hand" pos=".2 0 .1"><joint name="ball" type="ball" damping=".01"/>
            <geom name="palm" type="capsule" size=".02 .05" pos=".03 0 0" euler="30 60 0"/>
            <site name="imu" pos=".02 .03 0" euler="10 20 30"/></body></body></body></worldbody>
      <tendon><fixed name="t"><joint joint="hinge" coef=".5"/><joint joint="slide" coef="2"/>
      </fixed></tendon><actuator><position name="a" joint="hinge" kp="3" gear="2"/></actuator>
      <sensor>{"".join(sensors)}<jointpos joint="hinge"/><jointvel name="rate" joint="slide"/>
        <ballquat joint="ball"/><ballangvel joint="ball"/><tendonpos tendon="t"/>
        <tendonvel tendon="t"/><actuatorpos actuator="a"/><actuatorvel actuator="a"/>
        <actuatorfrc actuator="a"/><jointactuatorfrc joint="hinge"/><subtreecom body="base"/>
        <subtreelinvel body="base"/><gyro site="imu" cutoff=".5"/><touch site="box" cutoff="9"/>
        <force site="imu"/><torque site="imu"/><rangefinder site="imu"/><contact body1="base"/>
        <accelerometer site="ground"/><framelinacc objtype="site" objname="ground"/>
      </sensor></mujoco>"""
    return exact(mujoco.MjModel.from_xml_string(xml))


def visited(m, count):
    d, rng = mujoco.MjData(m), np.random.default_rng(0)
    for _ in range(count):
        mujoco.mj_resetData(m, d)
        mujoco.mj_integratePos(
            m, d.qpos, rng.normal(size=m.nv) * np.r_[0.1, 0.1, 0, [1] * 4, 0, 1, 1, 1], 1
        )
        d.qvel, d.ctrl = rng.normal(size=m.nv), rng.normal(size=m.nu)
        mujoco.mj_forward(m, d)
        yield d


def test_every_supported_sensor_equals_mujocos():
    m, touched = scene(), []
    assert {*m.sensor_type} == {*Sensor}
    assert all(getattr(mujoco.mjtSensor, f"mjSENS_{x.name}") == x.value for x in Sensor)
    sys = kg.load(m)
    for d in visited(m, 60):
        found = kg.read_sensors(sys, kg.State.from_mujoco(sys, d))
        np.testing.assert_allclose(found, d.sensordata, rtol=1e-6, atol=1e-6)
        touched.append(d.sensordata[m.sensor_adr[m.sensor_type == Sensor.TOUCH]] > 0)
    assert np.any(touched, 0).all()
    assert not np.all(touched, 0).any()


def assert_readings_match(m, count):
    sys = kg.load(m)
    for d in visited(m, count):
        found = kg.read_sensors(sys, kg.State.from_mujoco(sys, d))
        np.testing.assert_allclose(found, d.sensordata, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "groups"),
    [
        (Disable.ACTUATION | Disable.CONTACT, 0),
        (Disable.CONSTRAINT | Disable.GRAVITY | Disable.SPRING, 1),
        (Disable.DAMPER | Disable.SPRING | Disable.CLAMPCTRL | Disable.REFSAFE, 0),
    ],
)
@pytest.mark.slow_after(1)
def test_sensors_follow_the_disable_flags(flags, groups):
    m = scene()
    m.opt.disableflags, m.opt.disableactuator = flags, groups
    assert_readings_match(m, 10)


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.slow_after(1)
def test_touch_on_a_mesh_site_follows_its_faces_and_not_its_hull(x64):
    outline = [(0, 0), (0.2, 0), (0.2, 0.05), (0.05, 0.05), (0.05, 0.2), (0, 0.2)]  # an L
    vertices = [(x, y, z) for z in (0, 0.04) for x, y in outline]
    faces = [face for k in range(1, 5) for face in ((0, k + 1, k), (6, 6 + k, 7 + k))]
    for k, after in enumerate(np.roll(range(6), -1)):
        faces += [(k, after, after + 6), (k, after + 6, k + 6)]
    meshes = tag("mesh", name="other", vertex=np.eye(4, 3))
    meshes += tag("mesh", name="L", vertex=vertices, face=faces)
    poses = [{"pos": [0, 0, z]} for z in (-0.02, 0.05, -0.1)] + [{"euler": [20, -30, 10]}]
    sites = (tag("site", name=k, type="mesh", mesh="L", **x) for k, x in enumerate(poses))
    xml = f"""<mujoco><asset>{meshes}</asset><worldbody><geom type="plane" size="0 0 1"/>
      {"".join(sites)}<body><freejoint/><geom size=".01"/></body></worldbody>
      <sensor>{"".join(tag("touch", site=k) for k in range(4))}</sensor></mujoco>"""
    m = exact(mujoco.MjModel.from_xml_string(xml))
    d, touched = mujoco.MjData(m), []
    on_inner_edges = [(0.02, 0.02), (0.1, 0.025), (0.025, 0.1)]
    with jax.enable_x64(x64):
        sys = kg.load(m)
        for point in [*on_inner_edges, *np.random.default_rng(0).uniform(-0.02, 0.2, (100, 2))]:
            d.qpos[:3] = *point, 0.009
            mujoco.mj_forward(m, d)
            found = kg.read_sensors(sys, kg.State.from_mujoco(sys, d))
            np.testing.assert_allclose(found, d.sensordata, rtol=1e-8 if x64 else 1e-4)
            touched.append(d.sensordata > 0)
    assert np.any(touched, 0).tolist() == [True, True, False, True]
    assert not np.all(touched, 0).any()


@pytest.mark.slow
def test_the_gradient_in_contact_equals_differences_of_mujoco():
    m = scene()
    sys, chosen = kg.load(m), [1, m.nsensor - 19, "rate"]
    d = next(d for d in visited(m, 60) if d.sensor(chosen[1]).data[0] > 0)
    state = kg.State.from_mujoco(sys, d)

    def ours(x):
        changed = sys.replace(body_mass=sys.body_mass * (1 + x))
        return kg.read_sensors(changed, state.replace(qvel=state.qvel + x), chosen)

    def theirs(x):
        other = scene()
        other.body_mass *= 1 + x
        mujoco.mj_setConst(other, moved := mujoco.MjData(other))
        moved.qpos, moved.qvel, moved.ctrl = d.qpos, d.qvel + x, d.ctrl
        mujoco.mj_forward(other, moved)
        return np.concatenate([moved.sensor(k).data for k in chosen])

    expected = (theirs(1e-6) - theirs(-1e-6)) / 2e-6
    np.testing.assert_allclose(jax.jacrev(ours)(0.0), expected, rtol=1e-5, atol=1e-5)


def test_a_sensor_that_cannot_be_read_is_named_and_blocks_no_other():
    spec = mujoco.MjSpec.from_file(str(kg.builtin_models()["pendulum"]))
    site = {"objtype": mujoco.mjtObj.mjOBJ_SITE, "objname": "tip"}
    spec.add_sensor(name="field", type=mujoco.mjtSensor.mjSENS_MAGNETOMETER, **site)
    spec.add_sensor(
        name="late", type=mujoco.mjtSensor.mjSENS_GYRO, interval=[0.04, 0], nsample=3, **site
    )
    spec.add_sensor(name="gyro", type=mujoco.mjtSensor.mjSENS_GYRO, **site)
    sys = kg.load(spec)
    states = kg.rollout(sys, sys.state(qvel=[2.0]), np.zeros((3, 1)))
    np.testing.assert_allclose(kg.read_sensors(sys, states, "gyro")[:, 1], states.qvel[:, 0])
    assert kg.read_sensors(sys, states, np.array(["gyro"])).shape == (4, 3)
    for name in ("field", "late"):
        with pytest.raises(kg.UnsupportedError, match=name):
            kg.read_sensors(sys, states, ["gyro", name])
    with pytest.raises(kg.ArgumentError, match="no sensors"):
        kg.read_sensors(plain := kg.load("pendulum"), plain.state())
