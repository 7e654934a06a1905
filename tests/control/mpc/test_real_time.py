"""The default controller's real-time iteration, on an arm with five steps to a knot."""

from pathlib import Path

import jax
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import centred_jacobians
from planning_models import chain

import kinegrad as kg
from kinegrad import mpc
from kinegrad.compiler import kernel
from kinegrad.control.transcription.chain_rule import linearize_steps

MODEL = mujoco.MjModel.from_xml_string(chain(2, 1, 0.3, 'motor ctrlrange="-20 20"', ".8 -.5"))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("steps", [6, 5, 2])
def test_the_jacobian_of_a_knot_is_the_product_of_mujocos(steps):
    sys, d = kg.load(MODEL), mujoco.MjData(MODEL)
    d.qpos, d.qvel, d.ctrl = [0.3, -0.8], [4.0, -6.0], [2.0, -1.0]
    start, each = sys.state(qpos=d.qpos, qvel=d.qvel, ctrl=d.ctrl), []
    for _ in range(steps):
        each.append(np.vstack([np.hstack(centred_jacobians(MODEL, d)), np.eye(2, 6, 4)]))
        mujoco.mj_step(MODEL, d)
    exact, coarse = np.linalg.multi_dot(each[::-1]), np.linalg.matrix_power(each[-1], steps)
    assert np.abs(exact - coarse).max() > 1e-4

    linearize = kernel(lambda is_coarse: linearize_steps(sys, start, steps, is_coarse))
    motion, jacobians = jax.vmap(linearize)(np.array([False, True]))
    assert_allclose(motion["qvel"], [d.qvel] * 2, rtol=1e-10)
    assert_allclose(jacobians.mT, [exact[:4], coarse[:4]], atol=1e-6)


def test_one_iteration_a_call_controls_as_well_as_many_and_a_hard_push_gets_a_second():
    sys, goal = kg.load(MODEL), MODEL.key("goal").qpos

    def run(controller):
        d, errors, iterations = mujoco.MjData(MODEL), [], []
        for k in range(160):
            d.qvel += np.array([15.0, -30.0]) * (k == 60)
            d.ctrl = controller(sys.state(qpos=d.qpos, qvel=d.qvel, time=d.time))
            mujoco.mj_step(MODEL, d, 5)
            errors.append(d.qpos - goal)
            iterations.append(int(controller.plan.iterations))
        assert_allclose(d.qpos, goal, atol=0.01)
        return np.sum(np.square(errors)), iterations

    cost, iterations = run(mpc.Controller(sys))
    assert cost < 1.01 * run(mpc.Controller(sys, max_iterations=50))[0]
    assert iterations[0] > 2
    assert iterations[60] == 2
    assert np.mean(iterations[1:]) < 1.1


def test_a_plan_with_controls_on_their_bounds_is_called_converged_only_at_the_optimum():
    slider = """<mujoco><option timestep=".02"/><worldbody><body><geom size=".1" mass="1.5"/>
        <joint name="x" type="slide" axis="1 0 0"/></body></worldbody>
        <actuator><motor joint="x" ctrlrange="-100 100"/></actuator></mujoco>"""
    sys = kg.load(mujoco.MjModel.from_xml_string(slider))
    state, goal = sys.state(qpos=[0.5], qvel=[-1.0]), sys.state(qpos=[-0.5])
    controller = mpc.Controller(sys, 60, goal=goal)
    controller(state)
    assert controller.status == mpc.Status.CONVERGED
    assert_allclose(controller.plan.cost, mpc.plan(sys, state, 60, goal=goal).cost, rtol=1e-5)


@pytest.mark.slow
def test_a_hand_with_dry_friction_does_not_get_stuck_on_a_poor_plan():
    path = Path(__file__).parents[4] / "shared" / "models" / "shadow_hand" / "scene.xml"
    if not path.exists():
        pytest.skip("needs MuJoCo Menagerie in ../shared/models")
    m, sys = mujoco.MjModel.from_xml_path(str(path)), kg.load(path)
    d, controller = mujoco.MjData(m), mpc.Controller(sys)
    d.qpos[:24] = np.clip(np.random.default_rng(0).uniform(-0.2, 0.2, 24), *m.jnt_range[:24].T)
    for _ in range(50):
        d.ctrl = controller(sys.state(qpos=d.qpos, qvel=d.qvel, time=d.time))
        mujoco.mj_step(m, d, 10)
    assert_allclose(d.qpos[:24], 0, atol=0.05)


@pytest.mark.slow
def test_steps_that_fail_at_rest_do_not_weaken_the_response_to_a_push():
    sys = kg.load("quadrotor")
    goal, controller, responses = mpc.default_goal(sys), mpc.Controller(sys), []
    for calls in range(1, 8):
        controller.reset()
        for k in range(calls):
            controller(goal, time=0.02 * k)
        responses.append(controller(goal.replace(qvel=0.1 * np.eye(6)[0]), time=0.02 * calls))
    best = mpc.plan(sys, goal.replace(qvel=0.1 * np.eye(6)[0])).controls[0]
    assert_allclose(responses, [best] * 7, atol=0.2 * np.ptp(best))
