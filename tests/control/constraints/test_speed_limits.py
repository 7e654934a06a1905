"""Speed limits: where a model keeps them, and that they hold at every step of MuJoCo."""

import pickle

import jax
import mujoco
import numpy as np
import pytest
from linear_problems import HORIZON, LIMITS, START, dense_optimum, linear_model, quadratic_cost
from planning_models import FAST, chain
from urdf_text import joint, link, robot, save

import kinegrad as kg
from kinegrad import constraints, mpc
from kinegrad.control.constraints.speed_limits import as_max_speed
from kinegrad.dynamics.io import saving

INF = np.inf
GRIPPER = robot(
    *map(link, "abcde"),
    joint("a", "b", "continuous", '<axis xyz="0 0 1"/><limit effort="30" velocity="1.5"/>'),
    joint("b", "c", "continuous", '<limit effort="30" velocity="0"/>'),
    joint("c", "d", "continuous", '<axis xyz="0 1 0"/><limit effort="30"/>'),
    joint("c", "e", "continuous", '<limit velocity="0.8"/><mimic joint="cd" multiplier="-2"/>'),
)


@pytest.fixture(scope="module")
def gripper(tmp_path_factory):
    return kg.load(save(tmp_path_factory.mktemp("urdf") / "gripper.urdf", GRIPPER))


def closed_loop(controller, sys, model, seconds, *, qvel=0.0, feedback=False, **changes):
    """MuJoCo's positions and speeds at every step, under a call every 20 ms."""
    controller.reset()
    data, positions, speeds = mujoco.MjData(model), [], []
    data.qvel = qvel
    for k in range(round(seconds / 0.002)):
        if k % 10 == 0 or (feedback and k % 5 == 0):
            state = sys.state(
                qpos=data.qpos.copy(), qvel=data.qvel.copy(), act=data.act.copy(), time=data.time
            )
            data.ctrl = controller.feedback(state) if k % 10 else controller(state, **changes)
        mujoco.mj_step(model, data)
        positions.append(data.qpos.copy())
        speeds.append(np.abs(data.qvel))
    return np.array(positions), np.array(speeds)


def test_a_urdf_keeps_its_limits_through_changes_and_files(gripper, tmp_path):
    changed = gripper.replace(timestep=0.01, body_mass=2 * gripper.body_mass)
    saved = kg.load(saving.save(changed, tmp_path / "gripper.xml"))
    scene = mujoco.MjSpec()
    scene.attach(
        kg.to_spec(gripper), prefix="left/", suffix="/2", frame=scene.worldbody.add_frame()
    )
    for sys in (gripper, changed, saved, kg.load(scene), pickle.loads(pickle.dumps(gripper))):
        np.testing.assert_array_equal(sys.max_speed, [1.5, INF, INF, 0.8])
    other = kg.load(save(tmp_path / "other.urdf", GRIPPER.replace('"1.5"', '"1.6"')))
    assert other.structure != gripper.structure  # or it would be given the same compiled limits


def test_a_scalar_limits_the_robot_and_leaves_free_what_it_cannot_drive():
    scene = mujoco.MjSpec.from_string("""<mujoco><worldbody>
        <body><freejoint/><geom size=".1"/>
          <body><joint name="hip"/><geom size=".1"/><body><joint/><geom size=".1"/></body></body>
        </body>
        <body pos="1 0 0"><freejoint/><geom size=".1"/></body>
        <body pos="2 0 0"><joint name="door"/><geom size=".1"/></body>
        <body pos="3 0 0"><freejoint/><geom size=".1"/><site name="rotor"/></body></worldbody>
        <actuator><motor joint="hip"/><motor site="rotor" gear="0 0 1"/></actuator></mujoco>""")
    expected = [INF] * 6 + [2, 2] + [INF] * 7 + [2] * 3 + [INF] * 3
    np.testing.assert_array_equal(as_max_speed(kg.load(scene).structure, 2), expected)


@pytest.mark.parametrize(
    ("value", "message"),
    [(0, "positive"), (np.nan, "positive"), ([1, 2], r"shape \(2,\)"), ("fast", "numbers")],
)
def test_a_bad_limit_is_refused(gripper, value, message):
    with pytest.raises(kg.ArgumentError, match=f"max_speed.*{message}"):
        mpc.Controller(gripper, max_speed=value)
    with pytest.raises(kg.ArgumentError, match=f"max_speed.*{message}"):
        mpc.plan(gripper, gripper.state(), max_speed=value)


def test_a_controller_keeps_the_limits_of_a_urdf_and_any_that_it_is_given(gripper):
    model, goal = kg.to_spec(gripper).compile(), gripper.state(qpos=[3, -3, 2, -4])
    controller = mpc.Controller(gripper, goal=goal)
    positions, speeds = closed_loop(controller, gripper, model, 0.6)
    assert np.all(speeds <= 1.005 * gripper.max_speed)
    assert speeds[:, 1].max() > 3
    assert not controller.health
    controller(gripper.state(qvel=[3, 0, 0, 0], time=0.6))
    assert controller.health == mpc.Health.CONSTRAINT_VIOLATED
    assert np.all(np.abs(positions[-1, [0, 3]]) > 0.8 * 0.6 * np.array([1.5, 0.8]))

    options = {"max_speed": 0.5, "qvel": [3, -2, 0, 0], "feedback": True}
    _, speeds = closed_loop(controller, gripper, model, 0.4, **options)
    assert speeds[50:].max() <= 0.505
    assert speeds[-1, [0, 1, 3]].min() > 0.45


@pytest.mark.slow
def test_speed_bounds_hold_between_the_calls_on_servos_that_saturate():
    servo = 'position kp="2000" kv="200" forcerange="-12 12"'
    model = mujoco.MjModel.from_xml_string(
        chain(2, 0.5, 0.2, servo, "2 -1.5", 'armature=".1"', FAST)
    )
    sys = kg.load(model)
    controller = mpc.Controller(sys, constraints=constraints.speed_bounds(1.0))
    for feedback in (False, True):
        positions, speeds = closed_loop(controller, sys, model, 1.0, feedback=feedback)
        assert speeds.max() <= 1.005
        assert np.abs(positions[-1]).min() > 0.7


@pytest.mark.slow
def test_the_limit_holds_on_servos_that_lag_and_saturate():
    servo = 'position kp="500" kv="30" timeconst=".03" forcerange="-8 8" ctrlrange="-3 3"'
    model = mujoco.MjModel.from_xml_string(
        chain(2, 0.5, 0.2, servo, "2 -1.5", 'armature=".1"', FAST)
    )
    sys = kg.load(model)
    controller = mpc.Controller(sys, max_speed=1.0)
    for feedback in (False, True):
        positions, speeds = closed_loop(controller, sys, model, 1.0, feedback=feedback)
        assert speeds.max() <= 1.005
        assert np.abs(positions[-1]).min() > 0.7


SYS, A, B = linear_model(2, LIMITS)


def plan(speed, solver, **options):
    options |= {"cost": quadratic_cost(SYS), "max_speed": [speed, INF], "solver": solver}
    return mpc.plan(SYS, SYS.state(**START), HORIZON, **options)


@pytest.mark.slow
def test_a_plan_and_its_derivative_are_those_of_the_dense_solution():
    def optimum(speed):
        def inequality(x, u):
            return np.r_[x[1:, 2], -x[1:, 2]] - 0.98 * speed

        return dense_optimum(A, B, inequality)[1]

    solver = mpc.ILQR(tolerance=1e-12, constraint_tolerance=1e-8)
    cost, slope = jax.value_and_grad(lambda speed: plan(speed, solver).cost)(0.2)
    assert cost == pytest.approx(optimum(0.2), rel=1e-6)
    assert slope == pytest.approx((optimum(0.201) - optimum(0.199)) / 0.002, rel=1e-3)
    assert slope < -0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"solver": mpc.Shooting(max_iterations=3)}, {"solver": mpc.ILQR(1), "dynamics": kg.step}],
    ids=["shooting", "own dynamics"],
)
def test_a_plan_keeps_the_limit_before_it_has_converged(options):
    found = plan(0.2, **options)
    assert (found.status, found.violation) == (mpc.Status.MAX_ITERATIONS, 0)
    assert 0.198 < np.abs(found.states.qvel[1:, 0]).max() <= 0.2
    replayed = kg.rollout(SYS, SYS.state(**START), found.controls)
    np.testing.assert_allclose(replayed.qvel[-1], found.states.qvel[-1], atol=1e-9)
