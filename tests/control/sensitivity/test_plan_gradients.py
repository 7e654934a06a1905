"""Implicit derivatives of plans against finite differences of plans."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from linear_problems import HORIZON, LIMITS, START, linear_model, quadratic_cost
from planning_models import FAST, chain

import kinegrad as kg
from kinegrad import constraints, costs, mpc

TIGHT = mpc.ILQR(max_iterations=1000, tolerance=1e-14, constraint_tolerance=1e-9)


def differences(fn, x):
    """With steps in proportion to each entry, lest one for a small weight cross a kink."""
    return np.transpose([(fn(x + e) - fn(x - e)) / (2 * e.sum()) for e in np.diag(3e-4 * x)])


def assert_gradient(plan, x, outputs):
    """Of a random mix of the outputs, to a part in 1e4 of each entry."""
    assert plan(x).status == mpc.Status.CONVERGED

    def mixed(x):
        values = jnp.concatenate([jnp.ravel(y) for y in outputs(plan(x))])
        return values @ np.random.default_rng(0).normal(size=len(values))

    expected = differences(mixed, x)
    assert np.abs(expected).min() > 1e-3
    np.testing.assert_allclose(jax.grad(mixed)(x), expected, rtol=1e-4)


@pytest.mark.slow
def test_the_gradient_of_a_swing_up_with_saturated_controls_and_active_constraints():
    """Its residuals and costates are large, so Gauss-Newton's Hessian would be far off."""
    base = kg.load("pendulum")

    @jax.jit
    def plan(x):
        weight, mass, angle, torque, speed, target, height = x
        sys = base.replace(
            body_mass=mass * base.body_mass, actuator_ctrlrange=torque * jnp.array([[-1.0, 1]])
        )
        rate = costs.residual(lambda sys, state, u, _: u - state.ctrl, weight=0.05)
        cost = costs.reach("tip", [-0.2, 0, height], weight) + costs.effort(0.02) + rate
        parts = [
            constraints.speed_bounds(speed),
            constraints.equality(lambda sys, state: jnp.sin(state.qpos - target), final=True),
        ]
        start = sys.state(qpos=[angle])
        return mpc.plan(sys, start, 25, cost=cost, constraints=parts, substeps=2, solver=TIGHT)

    x = np.array([30.0, 1.1, 0.3, 6.0, 3.5, 2.4, 1.7])
    found = plan(x)
    assert np.abs(found.controls).max() == 6 and np.abs(found.states.qvel).max() > 3.5 - 1e-6
    assert_gradient(plan, x, lambda p: (p.controls, p.states.qpos, p.states.qvel, p.term_costs))


@pytest.mark.slow
def test_the_gradient_on_the_rotation_group_in_the_goal_and_the_start():
    sys = kg.load("quadrotor")

    @jax.jit
    def plan(x):
        start = sys.state(qpos=[0, 0, 1, 1, x[0], 0.1, 0], qvel=[0, 0, 0, 0.5, x[1], 0])
        goal = sys.state(qpos=[x[2], 0, 1, 1, 0, 0, x[3]])
        return mpc.plan(sys, start, 20, goal=goal, solver=TIGHT)

    x = np.array([0.1, -0.4, 0.05, 0.1])
    assert_gradient(plan, x, lambda p: (p.controls, p.states.qpos, p.cost))


@pytest.mark.slow
def test_the_gradient_of_servos_on_their_force_limits():
    servo = 'position kp="200" kv="10" forcerange="-4 4"'
    xml = chain(1, 1, 0.5, servo, "1", options=f'{FAST} timestep=".02"')
    base = kg.load(mujoco.MjModel.from_xml_string(xml))

    @jax.jit
    def plan(x):
        sys = base.replace(actuator_forcerange=x[0] * jnp.array([[-1.0, 1]]))
        cost = costs.state(sys.state(qpos=[x[1]]), velocity=x[2]) + costs.effort(0.01)
        return mpc.plan(sys, sys.state(), 20, cost=cost, solver=TIGHT)

    x = np.array([3.0, 0.3, 0.01])
    assert plan(x).controls[0, 0] == pytest.approx(3 / 200, rel=1e-3)
    assert_gradient(plan, x, lambda p: (p.controls, p.states.qpos))


SYS = linear_model(2, LIMITS)[0]


@jax.jit
def linear_plan(time, solver=TIGHT, warm_start=None):
    moving = costs.residual(lambda sys, state, u, _: state.qpos - jnp.sin(3 * state.time))
    start, cost = SYS.state(**START, time=time), quadratic_cost(SYS) + moving
    return mpc.plan(SYS, start, HORIZON, cost=cost, solver=solver, warm_start=warm_start)


@pytest.mark.slow
def test_forward_mode_in_a_batch_equals_differences_and_gains_have_no_derivative():
    times = np.array([0.2, 0.9])
    found = jax.vmap(lambda t: jax.jvp(linear_plan, (t,), (1.0,))[1])(times)
    for time, tangent in zip(times, found.controls, strict=True):
        expected = differences(lambda t: linear_plan(t[0]).controls.ravel(), np.array([time]))
        np.testing.assert_allclose(tangent.ravel(), expected[:, 0], atol=1e-6)
    np.testing.assert_allclose(found.states.time, 1)
    assert np.isnan(found.gains).all()


@pytest.mark.slow
def test_only_what_depends_on_an_unconverged_plan_is_nan():
    @jax.jit
    @jax.grad
    def slope(time, solver, weight):
        return time + weight * linear_plan(time, solver).cost

    assert np.isfinite(slope(0.2, TIGHT, 1.0))
    assert np.isnan(slope(0.2, mpc.ILQR(max_iterations=1), 1.0))
    assert slope(0.2, mpc.ILQR(max_iterations=1), 0.0) == 1


@pytest.mark.slow
def test_the_gradient_of_a_closed_loop_passes_through_warm_starts():
    def end(time):
        def advance(plan, _):
            return linear_plan(plan.controls[2, 0], warm_start=plan), None

        return jax.lax.scan(advance, linear_plan(time), length=2)[0].cost

    expected = differences(jax.jit(lambda t: end(t[0])), np.array([0.2]))
    np.testing.assert_allclose(jax.grad(end)(0.2), expected, rtol=1e-5)


def test_unsupported_derivatives_raise():
    def in_a_loop(time):
        return jax.lax.scan(lambda t, _: (linear_plan(t).cost, None), time, length=2)[0]

    for fn in (lambda t: linear_plan(t).cost, in_a_loop):
        with pytest.raises(kg.UnsupportedError, match="first derivatives only"):
            jax.eval_shape(jax.hessian(fn), 0.2)
    with pytest.raises(kg.UnsupportedError, match="MPPI is not differentiable"):
        jax.grad(lambda t: linear_plan(t, mpc.MPPI()).cost)(0.2)


@pytest.mark.slow
def test_a_default_plan_in_a_flat_valley_has_the_gradient_of_the_optimum():
    sys = kg.load("acrobot")

    @jax.jit
    def angle(weight, start, solver):
        cost = costs.state(sys.state("goal"), weight) + costs.effort(0.01)
        plan = mpc.plan(sys, sys.state(qpos=jnp.array([start, 0])), 100, cost=cost, solver=solver)
        return plan.states.qpos[50, 0]

    slope, tight = jax.jit(jax.grad(angle)), mpc.ILQR(tolerance=1e-15, max_iterations=5000)
    for start in (0.9, 1.2, 1.4, 1.6):
        expected = (angle(1.01, start, tight) - angle(0.99, start, tight)) / 0.02
        np.testing.assert_allclose(slope(1.0, start, mpc.ILQR()), expected, rtol=5e-3)
        with jax.enable_x64(False):  # the default precision, which resolves the optimum less well
            np.testing.assert_allclose(slope(1.0, start, mpc.ILQR()), np.asarray(expected), 0.05)


@pytest.mark.slow
def test_the_gradient_of_an_optimum_on_a_kink_follows_the_kink():
    """Each u minimises (u - target)² / 2 + weight |u - centre|, which is soft thresholding."""
    sys, targets = mpc.blank_system(1, 2, 0.1), np.array([0.5, 2.0])

    def controls(x):
        shift, weight, centre = x

        def cost(sys, state, ctrl):
            return jnp.sum((ctrl - targets - shift) ** 2 / 2 + weight * jnp.abs(ctrl - centre))

        return mpc.plan(sys, sys.state(), 3, cost=cost, dynamics=lambda s, x, u: x).controls

    found = jax.jit(jax.jacrev(controls))(np.array([0.0, 1.0, 0.2]))
    np.testing.assert_allclose(found, np.tile([[0, 0, 1], [1, -1, 0]], (3, 1, 1)), atol=1e-5)


@pytest.mark.slow
def test_plans_that_end_against_a_jump_have_one_sided_derivatives():
    """A hopper is pushed so hard that its foot lifts and lands."""
    sys, horizon = kg.load("hopper"), 30
    home = sys.state("home")

    def planned(weight, qvel):
        cost = costs.state(home, velocity=2e-3) + costs.effort(weight * 1e-5)
        start, final = home.replace(qvel=qvel), 1e3 * costs.state(home, velocity=2e-3)
        return mpc.plan(sys, start, horizon, cost=cost, final_cost=final)

    def replayed(controls, qvel):
        return kg.rollout(sys, home.replace(qvel=qvel), controls.repeat(2, 0)).qpos[2::2]

    pushes = 0.6 * np.random.default_rng(1).normal(size=(8, sys.nv))
    batched = jax.jit(jax.vmap(lambda v: jax.jvp(lambda w: planned(w, v), (1.0,), (1.0,))))
    plans, tangents = batched(pushes)
    assert (plans.status == mpc.Status.STALLED).sum() >= 2
    # The envelope theorem: to first order, the plan's own change leaves its cost alone.
    np.testing.assert_allclose(tangents.cost, plans.terms["effort"], rtol=1e-3)
    assert np.abs(tangents.controls).max((1, 2)).min() > 0.1
    for k, qvel in enumerate(pushes):
        moved = jax.jvp(replayed, (plans.controls[k], qvel), (tangents.controls[k], 0 * qvel))[1]
        np.testing.assert_allclose(tangents.states.qpos[k, 1:], moved, atol=1e-6)
