"""A cost on a force sensor makes an arm press, as MuJoCo measures it."""

import mujoco
import numpy as np
import pytest

import kinegrad as kg
from kinegrad import costs, mpc

ARM = """<mujoco><default><joint axis="0 1 0" damping="1" armature=".02"/>
  <geom type="capsule" size=".02" contype="0" conaffinity="0"/></default><worldbody>
  <geom type="plane" size="1 1 1" contype="1"/>
  <body pos="0 0 .25"><joint name="a"/><geom fromto="0 0 0 .3 0 0"/>
    <body pos=".3 0 0"><joint name="b"/><geom fromto="0 0 0 .1 0 -.2"/>
      <body pos=".1 0 -.225"><site name="wrist"/><geom type="sphere" conaffinity="1" mass=".001"/>
  </body></body></body></worldbody><actuator><motor joint="a"/><motor joint="b"/></actuator>
  <sensor><force name="wrist" site="wrist"/></sensor></mujoco>"""


@pytest.mark.slow
def test_an_arm_presses_with_ten_newtons():
    model = mujoco.MjModel.from_xml_string(ARM)
    sys, data, wrench = kg.load(model), mujoco.MjData(model), np.zeros(6)
    cost = costs.sensor("wrist", [0, 0, -10.0]) + costs.height("wrist", 0.02, 1e5)
    cost += costs.joint_velocity(10.0) + costs.effort(1e-3)
    controller, forces = mpc.Controller(sys, cost=cost, horizon=20), []
    for _ in range(100):
        data.ctrl = controller(kg.State.from_mujoco(sys, data))
        mujoco.mj_step(model, data, 5)
        if data.ncon:
            mujoco.mj_contactForce(model, data, 0, wrench)
        forces.append(wrench[0] * (data.ncon > 0))
    np.testing.assert_allclose(forces[50:], 10, rtol=0.05)
    with pytest.raises(kg.ArgumentError, match="target of the sensor 'wrist'"):
        costs.sensor("wrist", [0, 1.0])(sys, sys.state(), np.zeros(2))
