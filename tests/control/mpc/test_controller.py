"""`mpc.Controller`, mostly on a sliding mass, for which it must equal the LQR gain."""

import contextlib
import copy
import dataclasses
import pickle
import threading
import time

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kinegrad as kg
from kinegrad import constraints, costs, mpc
from kinegrad.control.mpc.closed_loop import background, clocks, dispatch

DT, HORIZON, LIMIT, EFFORT = 0.02, 60, 100.0, 1e-3
# Gravity is not exactly zero, so that a test can switch it on with no recompile.
SLIDER = f"""<mujoco><option timestep="{DT}" gravity="-1e-30 0 0"/><worldbody><body>
    <joint name="x" type="slide" axis="1 0 0"/><geom size=".1" mass="1"/></body></worldbody>
    <actuator><motor joint="x" ctrlrange="-{LIMIT} {LIMIT}"/></actuator></mujoco>"""


@pytest.fixture(scope="module")
def sys():
    return kg.load(mujoco.MjModel.from_xml_string(SLIDER))


def matrices(mass=1.0):
    return np.array([[1, DT], [0, 1]]), np.array([[DT**2], [DT]]) / mass


def lqr_gain(mass=1.0):
    """At the first knot, by the Riccati recursion."""
    (a, b), q = matrices(mass), np.diag([1.0, 0.01])
    p = q
    for _ in range(HORIZON):
        gain = -np.linalg.solve(EFFORT + b.T @ p @ b, b.T @ p @ a)
        p = q + a.T @ p @ (a + b @ gain)
    return gain


def towards(sys, x=0.0, speed=0.0):
    """A target that starts at `x` and moves."""
    ends = [sys.state(qpos=[x + speed * t], qvel=[speed], time=t) for t in (0.0, 100.0)]
    path = jax.tree.map(lambda *parts: jnp.stack(parts), *ends)
    return costs.track(path, velocity=0.01) + costs.effort(EFFORT)


def build(sys, **options):
    return mpc.Controller(sys, HORIZON, **({"cost": towards(sys)} | options))


def at(sys, x, v=0.0, t=0.0):
    return sys.state(qpos=[x], qvel=[v], time=t)


def drive(sys, control, steps, delay=0):
    """Positions and controls of MuJoCo's slider, whose controls arrive `delay` steps late."""
    m = mujoco.MjModel.from_xml_string(SLIDER)
    d, ctrls, positions = mujoco.MjData(m), [np.zeros(1)] * delay, []
    d.qpos = 1.0
    for k in range(steps):
        ctrls.append(np.array(control(kg.State.from_mujoco(sys, d), k)))
        d.ctrl = ctrls[k]
        mujoco.mj_step(m, d)
        positions.append(d.qpos[0])
    return np.array(positions), np.ravel(ctrls[delay:])


@contextlib.contextmanager
def no_compiling():
    events = []

    def count(event, seconds, **_):
        events.extend([event] if "compile" in event else [])

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert events == []


def test_it_is_the_lqr_law_and_follows_new_costs_and_systems_without_compiling(sys):
    controller, heavy = build(sys).warmup(), sys.replace(body_mass=1.5 * sys.body_mass)
    moved, states = towards(sys, 0.25), [at(sys, 0.5, -1.0, k * DT) for k in range(5)]
    assert (controller.plan, controller.status, controller.plan_age) == (None, None, np.inf)
    with no_compiling():
        found = [controller(states[0]), controller(states[1], cost=moved)]
        found += [controller(states[2], sys=heavy), controller(states[3])]
        found += [controller.feedback(states[3])]
        assert controller.plan is not None
    expected = [lqr_gain() @ [0.5, -1], lqr_gain() @ [0.25, -1], *[lqr_gain(1.5) @ [0.25, -1]] * 3]
    assert_allclose(found, expected, rtol=1e-6)
    assert controller.status == mpc.Status.CONVERGED


def test_the_default_goal_can_change_after_the_first_call_without_compiling(sys):
    controller, goal = mpc.Controller(sys, HORIZON), at(sys, -0.5)
    controller(state := at(sys, 1.0))
    kg.step(sys, state, jnp.zeros(1))
    with no_compiling():
        for k in range(1, 150):
            state = kg.step(
                sys, state, controller(state, time=k * DT, goal=goal if k == 5 else None)
            )
    assert_allclose(state.qpos, -0.5, atol=1e-3)


def test_a_state_of_other_types_causes_no_compile(sys):
    controller, state = build(sys).warmup(), at(sys, 0.5, -1.0)
    single = jax.tree.map(lambda x: np.asarray(x, np.float32), state)
    narrow = dataclasses.replace(state, qvel=jnp.array([-1]), time=jnp.asarray(DT))
    with no_compiling():
        found = [controller(single), controller(narrow), controller.feedback(single, DT)]
        found += [controller(dataclasses.replace(state, qpos=[0.5], time=2 * DT))]
    assert_allclose(found, [lqr_gain() @ [0.5, -1]] * 4, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "time", "compiles"), [({}, None, 0), ({}, 0.0, 1), ({"latency": 3 * DT}, None, 1)]
)
def test_a_robots_first_call_compiles_feedback_too(sys, monkeypatch, options, time, compiles):
    calls = []
    monkeypatch.setattr(dispatch, "follow", calls.append)
    build(sys, **options)(at(sys, 1.0), time)
    assert len(calls) == compiles


def test_the_plan_is_shifted_by_fractions_of_a_knot(sys):
    controller = build(sys)
    controller(at(sys, 1.0))
    plan = controller.plan
    for knots in (0.4, 2.25):
        k, share = int(knots), knots % 1
        points = np.hstack([plan.states.qpos, plan.states.qvel])
        planned, error = (1 - share) * points[k] + share * points[k + 1], np.array([0.01, -0.02])
        ctrl = controller.feedback(at(sys, *(planned + error), knots * DT))
        assert_allclose(ctrl, plan.controls[k] + plan.gains[k] @ error, rtol=1e-9)
        assert controller.plan_age == pytest.approx(knots * DT)


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.slow
def test_unix_time_gives_the_same_run_and_a_moving_target_is_tracked(sys, x64):
    with jax.enable_x64(x64):
        sys = kg.load(mujoco.MjModel.from_xml_string(SLIDER))
        controller = build(sys, cost=towards(sys, 0.0, 0.5))
        positions, ctrls = drive(sys, lambda state, k: controller(state), 100)
        controller.reset()
        unix = drive(sys, lambda x, k: controller(x.replace(time=0), time=1.8e9 + k * DT), 100)[1]
        if not x64:  # which cannot count from there, so the costs' time starts at zero
            controller.reset()
            both = drive(sys, lambda x, k: controller(x.replace(time=1.8e9), 1.8e9 + k * DT), 100)
            assert_allclose(both[1], ctrls, atol=1e-3)
        assert controller.plan.controls.dtype == (np.float64 if x64 else np.float32)
    assert_allclose(unix, ctrls, atol=1e-3)
    assert positions[-1] == pytest.approx(0.5 * 100 * DT, abs=1e-3)


def test_a_clock_that_stands_or_runs_backwards_raises_and_changes_nothing(sys):
    controller = build(sys)
    first = controller(at(sys, 1.0, t=5.0))
    with pytest.raises(kg.ArgumentError, match=r"stands still.*time="):
        controller(at(sys, 1.0, t=5.0))
    with pytest.raises(kg.ArgumentError, match=r"backwards.*reset\(\)"):
        controller(at(sys, 1.0, t=4.0))
    with pytest.raises(kg.ArgumentError, match="time must be a finite"):
        controller(at(sys, 1.0), time=np.nan)
    with pytest.raises(kg.ArgumentError, match="has shape"):
        controller(at(sys, 1.0, t=6.0), cost=costs.effort([1.0, 2.0]))
    assert_allclose(controller(at(sys, 1.0, t=5.01)), first, rtol=1e-6)
    controller.reset()
    assert_array_equal(controller(at(sys, 1.0, t=4.0)), first)


@pytest.mark.parametrize("fault", ["qpos", "everything", "huge", "system"])
def test_a_fault_gives_the_last_good_plans_control_and_then_recovers(sys, fault):
    controller, state = build(sys), at(sys, 1.0)
    controller(state)
    good = controller.plan
    broken = jax.tree.map(lambda x: x * np.nan, sys) if fault == "system" else sys
    for k in (1, 2, 3):
        state = good.states[k]
        measured = {
            "qpos": state.replace(qpos=[np.nan]),
            "everything": state.replace(qpos=[np.nan], qvel=[np.inf], time=np.nan if k > 1 else DT),
            "huge": state.replace(qvel=[1e30]),
            "system": state,
        }[fault]
        assert_allclose(controller(measured, sys=broken), good.controls[k], rtol=1e-9)
        assert (controller.status, controller.plan) == (mpc.Status.NON_FINITE, good)
        assert controller.plan_age == pytest.approx(k * DT)
        assert str(controller.health) == (
            "SOLVE_FAILED" if sys is not broken else "BAD_MEASUREMENT"
        )
    ctrl = controller(at(sys, 0.3, 0.1, 4 * DT), sys=sys)
    assert_allclose(ctrl, lqr_gain() @ [0.3, 0.1], rtol=1e-6)
    assert (controller.status, controller.plan_age) == (mpc.Status.CONVERGED, 0)
    assert not controller.health


def test_a_plan_is_stale_once_half_of_it_is_used_and_until_the_next_call(sys):
    controller = build(sys)
    controller(at(sys, 1.0))
    controller.feedback(at(sys, 0.0, t=0.45 * HORIZON * DT))
    assert f"{controller.health}" == "OK"
    controller.feedback(at(sys, np.nan, t=0.55 * HORIZON * DT))
    assert f"{controller.health}" == "STALE_PLAN|BAD_MEASUREMENT"
    controller(at(sys, 0.0, t=0.6 * HORIZON * DT))
    assert not controller.health


def test_a_control_that_is_held_for_two_knots_is_their_mean(sys):
    controller = build(sys)
    for k in range(4):
        ctrl = controller(at(sys, 1.0, t=2 * k * DT))
        assert_allclose(ctrl, controller.plan.controls[: 1 + (k >= 2)].mean(0), rtol=1e-12)
    controller.feedback(at(sys, 1.0, t=7 * DT))
    assert_array_equal(controller(at(sys, 1.0, t=8 * DT)), controller.plan.controls[0])


def test_a_nan_before_any_plan_holds_the_pose(sys):
    pulled = sys.replace(gravity=[-3.0, 0, 0])
    controller = build(pulled)
    assert_allclose(controller(at(pulled, np.nan)), [3.0])
    assert (controller.status, controller.plan) == (mpc.Status.NON_FINITE, None)
    controller(at(pulled, 1.0, t=DT))
    assert controller.status == mpc.Status.CONVERGED


def test_latency_is_cancelled_by_prediction(sys):
    """With an exact model, the run equals one without delay that starts later."""
    prompt, late = build(sys), build(sys, latency=3 * DT)
    expected = drive(sys, lambda state, k: prompt(state), 40)[0]
    assert_allclose(
        drive(sys, lambda state, k: late(state), 43, delay=3)[0][3:], expected, atol=1e-6
    )
    assert late.plan.states.time[0] == pytest.approx(45 * DT)


def stiff(sys):
    """A cost whose gain on velocity is nearly deadbeat."""
    return towards(sys).terms[0] + costs.effort(1e-6)


@pytest.mark.parametrize("delays", [(2,), (4,), (2, 3, 4)])
def test_a_high_gain_tolerates_a_delay_that_is_not_the_declared_one(sys, delays):
    controller, (a, b) = build(sys, cost=stiff(sys), latency=3 * DT), matrices()
    x, sent, rng = np.array([0.05, 0.0]), [np.zeros(1)] * 4, np.random.default_rng(0)
    for k in range(120):
        sent.append(np.asarray(controller(at(sys, *x, k * DT))))
        x = a @ x + b @ sent[-1 - rng.choice(delays)]
    assert np.abs(x).max() < 1e-3


def test_a_push_at_rest_is_not_taken_for_an_error_in_timing(sys):
    controller = build(sys, latency=3 * DT)
    for k in range(5):
        controller(at(sys, 0.0, t=k * DT))
    ctrl = controller(at(sys, 0.0, 1.0, 5 * DT))
    assert_allclose(ctrl, lqr_gain() @ [3 * DT, 1.0], rtol=1e-4)


def test_feedback_that_is_held_for_two_knots_is_the_mean_of_the_closed_loop(sys):
    controller, (a, b), error = build(sys, cost=stiff(sys)), matrices(), np.array([0.01, 0.1])
    controller(at(sys, 0.0))
    controller.feedback(at(sys, 0.0, t=2 * DT))
    first, second = np.asarray(controller.plan.gains)[4:6]
    expected = (first @ error + second @ (a + b @ first) @ error) / 2
    assert_allclose(controller.feedback(at(sys, *error, 4 * DT)), expected, rtol=1e-9)


def test_budgets_count_iterations(sys):
    solver = mpc.ILQR(tolerance=0)
    controller = build(sys, solver=solver, max_iterations=1, first_iterations=2)
    counts = []
    for k in range(3):
        controller(at(sys, 50.0 * (-1) ** k, t=k * DT))
        counts.append(int(controller.plan.iterations))
    assert counts == [2, 1, 1]


def test_a_time_budget_runs_what_fits_and_counts_overruns(sys, monkeypatch):
    now, asked = [0.0], []
    monkeypatch.setattr(clocks, "perf_counter", lambda: now[0])

    def run(iterations, done):
        asked.append(iterations)
        now[0] += iterations
        return iterations, True

    clocks.IterationTimer().spend(run, max_iterations=1000, deadline=20.5)
    assert sum(asked) == 20
    assert len(asked) < 8
    monkeypatch.undo()

    hurried, patient, state = (
        build(sys, time_budget=1e-9),
        build(sys, time_budget=1e3),
        at(sys, 50.0),
    )
    hurried(state), patient(state)
    assert (hurried.plan.iterations, hurried.overruns) == (1, 1)
    assert (hurried.health, patient.health) == (mpc.Health.OVERRUN, mpc.Health.OK)
    assert (patient.status, patient.overruns) == (mpc.Status.CONVERGED, 0)
    assert len(patient.plan.history) == patient.plan.iterations > 1
    assert patient.plan.history.cost[0] == pytest.approx(hurried.plan.cost)
    assert patient.plan.cost < hurried.plan.cost


@pytest.mark.parametrize("pace", [1.0, 0.7])
def test_a_call_overruns_if_it_outlasts_the_period_of_a_plant_in_real_time(sys, monkeypatch, pace):
    controller, overran = build(sys), []
    for k in range(20):
        began, duration = pace * 2 * k * DT, {12: 1.9 * DT, 15: 2.1 * DT}.get(k, 0.1 * DT)
        monkeypatch.setattr(clocks, "perf_counter", iter([began, began + duration]).__next__)
        controller(at(sys, 0.0, t=2 * k * DT))
        overran += [k] * (controller.health == mpc.Health.OVERRUN)
    assert (overran, controller.overruns) == (([15], 1) if pace == 1 else ([], 0))


def test_the_pure_form_equals_calls_under_scan_and_vmap(sys):
    controller, lost = build(sys), np.arange(30) == 7

    def episode(x, target):
        def turn(carry, lost):
            state, memory = carry
            measured = state.replace(qpos=jnp.where(lost, np.nan, state.qpos))
            ctrl, memory = controller.step(memory, measured, cost=towards(sys, target))
            health = memory.health & ~mpc.Health.OVERRUN
            return (kg.step(sys, state, ctrl), memory), (ctrl[0], memory.status, health)

        state = at(sys, x)
        return jax.lax.scan(turn, (state, controller.init(state)), lost)[1]

    ctrls, statuses, health = jax.vmap(episode)(jnp.array([1.0, -2.0]), jnp.array([0.5, 0.0]))
    assert_array_equal(statuses == mpc.Status.NON_FINITE, [lost, lost])
    assert_array_equal(health, [lost * mpc.Health.BAD_MEASUREMENT.value] * 2)

    def call(state, k):
        return controller(
            state.replace(qpos=[np.nan]) if lost[k] else state, cost=towards(sys, 0.5)
        )

    assert_allclose(ctrls[0], drive(sys, call, 30)[1], atol=1e-8)


@pytest.fixture
def gate(monkeypatch):
    """Solves in the background wait for `gate()`, which returns once one has ended."""
    may_run, solve = threading.Semaphore(0), background.solve

    def gated(*args):
        assert may_run.acquire(timeout=60)
        return solve(*args)

    def let_one_run(controller):
        may_run.release()
        controller._worker._running[1].exception(timeout=60)

    monkeypatch.setattr(background, "solve", gated)
    return let_one_run


def threads():
    return [t for t in threading.enumerate() if t.name.startswith("kinegrad-controller")]


def test_the_background_answers_at_once_and_plans_for_when_it_will_be_ready(sys, gate):
    """Each solve takes four steps, and then one takes ten."""
    ends, ages, starts = (4, 8, 12, 16, 26), [], {}
    drive(sys, lambda *_: [0.0], 1)  # reading the plant compiles too
    with build(sys, background=True).warmup() as controller, no_compiling():

        def control(state, k):
            ctrl = controller(state)
            ages.append(round(controller.plan_age / DT))
            starts[k] = np.asarray(controller.plan.states.time)[0] / DT
            assert (mpc.Health.OVERRUN in controller.health) == (k >= 23)
            if k in ends:
                gate(controller)
            return ctrl

        positions = drive(sys, control, 28)[0]
        assert len(threads()) == 1
        gate(controller)
    assert threads() == []
    assert ages[:14] == [0, 1, 2, 3, 4, 4, 5, 6, 7, 4, 5, 6, 7, 4]
    assert_allclose([starts[k] for k in (5, 9, 13, 27)], [1, 9, 13, 21], atol=1e-6)
    assert controller.overruns == 1
    prompt = build(sys)
    assert_allclose(positions, drive(sys, lambda state, k: prompt(state), 28)[0], atol=1e-4)


def test_the_background_reports_faults_and_carries_on(sys, gate):
    with build(sys, background=True) as controller:
        controller(at(sys, 1.0))
        ctrl = controller(at(sys, np.nan, t=DT))
        assert controller.status == mpc.Status.NON_FINITE
        assert_allclose(ctrl, controller.plan.controls[1])
        assert controller.health == mpc.Health.BAD_MEASUREMENT
        controller(at(sys, 1.0, t=3 * DT))
        gate(controller)
        controller(at(sys, 1.0, t=5 * DT))
        assert (controller.status, controller.plan_age) == (
            mpc.Status.CONVERGED,
            pytest.approx(2 * DT),
        )
        gate(controller)


def test_a_scalar_weight_becomes_a_vector_and_back_without_compiling(sys):
    states = jax.tree.map(lambda *x: jnp.stack(x), *[at(sys, 0.0, t=t) for t in (0.0, 100.0)])
    vectors = costs.track(states, [1.0, 0.1], velocity=[0.1]) + costs.effort([EFFORT])
    controller = build(sys, cost=2 * costs.track(states) + costs.effort(1.0)).warmup()
    measured = [at(sys, 0.5, -1.0, k * DT) for k in range(3)]
    scalars = towards(sys)
    with no_compiling():
        controller(measured[0])
        found = [controller(measured[1], cost=vectors), controller(measured[2], cost=scalars)]
    assert_allclose(found, [lqr_gain() @ [0.5, -1]] * 2, rtol=1e-6)


@pytest.fixture
def compile_gate(monkeypatch):
    """Compiles in a thread wait for `compile_gate(controller)`, which returns at their end."""
    may_run, compiled = threading.Semaphore(0), dispatch.compiled

    def gated(*args, **kwargs):
        is_main = threading.current_thread() is threading.main_thread()
        assert is_main or may_run.acquire(timeout=60)
        return compiled(*args, **kwargs)

    def let_one_run(controller):
        may_run.release()
        controller.close()

    monkeypatch.setattr(dispatch, "compiled", gated)
    return let_one_run


def test_a_plant_in_real_time_is_replanned_for_while_changes_compile(
    sys, compile_gate, monkeypatch
):
    ticks, heavy = iter(range(100)), sys.replace(body_mass=1.5 * sys.body_mass)
    controller = build(sys).warmup()

    def call(**changes):
        k = next(ticks)
        monkeypatch.setattr(clocks, "perf_counter", lambda: 7 + k * DT + 0.004 * (k % 5 == 0))
        ctrl = controller(at(sys, 0.5, -1.0, k * DT), **changes)
        assert controller.plan_age == 0
        return ctrl, controller.health

    for _ in range(12):
        call()
    old, compiling = pytest.approx(lqr_gain(1.5) @ [0.5, -1]), mpc.Health.COMPILING
    assert call(final_cost=costs.reach("nowhere", [0, 0, 0]))[1] == compiling
    call(goal=at(sys, 0.2))
    assert call(sys=heavy) == (old, compiling)  # new numbers need not wait their turn
    compile_gate(controller)
    with pytest.raises(kg.ArgumentError, match="nowhere"):
        call()
    assert call() == (old, compiling)
    goal = at(sys, 0.3)
    assert call(goal=goal) == (old, compiling)
    compile_gate(controller)
    fresh = mpc.Controller(heavy, HORIZON, goal=goal)
    expected = [fresh(at(sys, 0.5, -1.0, k * DT)) for k in range(3)][-1]
    with no_compiling():
        ctrls, healths = zip(*[call() for _ in range(3)], strict=True)
        assert_allclose(ctrls[-1], expected, rtol=1e-6)
        assert not any(healths)
        assert call(cost=towards(sys)) == (old, mpc.Health.OK)
    assert not [t for t in threading.enumerate() if t.name.startswith("kinegrad-compiler")]


def test_the_background_keeps_its_plan_across_a_compile(sys, compile_gate):
    with build(sys, background=True) as controller:
        controller(at(sys, 1.0))
        plan, goal = controller.plan, at(sys, -0.5)
        controller(plan.states[1], goal=goal)
        assert_allclose(controller.feedback(plan.states[2]), plan.controls[2], rtol=1e-6)
        assert controller.health == mpc.Health.COMPILING
        compile_gate(controller)
        states = [plan.states[3], plan.states[4]]
        with no_compiling():
            found = [controller(states[0]), controller.feedback(states[1])]
            assert not controller.health
        assert_allclose(found, plan.controls[3:5], rtol=1e-6)
        controller.reset()
        assert_allclose(controller(goal), 0, atol=1e-6)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_goes_on_by_itself_even_if_it_is_made_during_a_compile(sys, compile_gate, clone):
    controller, goal = build(sys, time_budget=1e3), at(sys, -0.5)
    controller(at(sys, 1.0))
    controller(at(sys, 1.0, t=DT), goal=goal)
    other, state = clone(controller), at(sys, 0.5, -1.0, 2 * DT)
    assert other.health == mpc.Health.COMPILING
    assert_allclose(other(state, cost=towards(sys, 0.25)), lqr_gain() @ [0.25, -1], rtol=1e-6)
    assert_allclose(controller(state), lqr_gain() @ [0.5, -1], rtol=1e-6)
    assert (other.health, controller.health) == (mpc.Health.OK, mpc.Health.COMPILING)
    compile_gate(controller)


def test_a_controller_with_the_users_function_can_be_deep_copied(sys):
    controller = build(sys, cost=lambda sys, state, ctrl: state.qpos @ state.qpos)
    tasks = [x._changes.running.setup.task for x in (controller, copy.deepcopy(controller))]
    assert jax.tree.structure(tasks[0]) == jax.tree.structure(tasks[1])


@pytest.mark.slow
def test_a_new_structure_and_function_compile_while_the_old_task_takes_the_new_states(
    sys, compile_gate
):
    text = SLIDER.replace("</body>", "<body/></body>").replace(f'"{DT}"', f'"{2 * DT}"')
    other = kg.load(mujoco.MjModel.from_xml_string(text))
    floor = constraints.inequality(lambda sys, state, ctrl: -2.0 - ctrl)
    controller = build(sys, time_budget=1e3)
    controller(at(sys, 0.5))
    ctrl = controller(at(other, 0.5, t=DT), sys=other, constraints=[floor])
    assert_allclose(ctrl, lqr_gain() @ [0.5, 0], rtol=1e-6)
    controller(at(other, 0.5, t=2 * DT), constraints=[floor])  # this needs no second compile
    compile_gate(controller)
    state = at(other, 0.5, t=3 * DT)
    with no_compiling():
        assert_allclose(controller(state), -2.0, atol=1e-3)
        assert (controller.plan.dt, controller.health) == (2 * DT, mpc.Health.OK)


def test_a_simulation_waits_for_a_change(sys):
    controller, goal = build(sys), at(sys, -0.5)
    for k in range(20):
        controller(goal, time=100.0 * k)
    assert_allclose(controller(goal, time=2000.0, goal=goal), 0, atol=1e-6)
    assert not controller.health


def test_a_forgotten_background_controller_leaves_no_thread(sys):
    controller = build(sys, background=True)
    controller(at(sys, 1.0)), controller(at(sys, 1.0, t=DT))
    (thread,) = threads()
    del controller
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.slow
def test_constraints_and_the_users_dynamics_are_passed_on(sys):
    def twice_as_strong(sys, state, ctrl):
        qvel = state.qvel + 2 * DT * ctrl
        return state.replace(qpos=state.qpos + DT * qvel, qvel=qvel)

    slow = constraints.inequality(lambda sys, state, ctrl, most: state.qvel**2 - most**2, 0.5)
    options = {"dynamics": twice_as_strong, "constraints": [slow], "latency": DT}
    controller = build(sys, **options, first_iterations=100, max_iterations=5)

    def control(state, k):
        ctrl = controller(state)
        assert not controller.health
        return 2 * ctrl

    positions = drive(sys, control, 160, delay=1)[0]
    assert np.abs(np.diff(positions)).max() / DT == pytest.approx(0.5, abs=0.01)
    assert abs(positions[-1]) < 0.01
    controller.reset()
    controller(at(sys, 1.0, 0.6))
    assert controller.health == mpc.Health.CONSTRAINT_VIOLATED


@pytest.mark.slow
def test_a_sampling_solver_closes_the_loop(sys):
    controller = build(sys, solver=mpc.MPPI())
    positions = drive(sys, lambda state, k: controller(state), 100)[0]
    assert controller.plan.iterations <= 2
    assert abs(positions[-1]) < 0.1


BAD_ARGUMENTS = {
    "max_iterations must be a whole number": {"max_iterations": 0},
    "time_budget must be a positive": {"time_budget": 0},
    "latency must be at least 0": {"latency": -1},
    "horizon must be a whole number": {"horizon": 2.5},
    "No option called 'costs'": {"costs": None},
    "solver must be a Solver": {"solver": "ilqr"},
    "goal must be a State": {"goal": [1.0]},
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments_name_the_fix(sys, message):
    with pytest.raises(kg.ArgumentError, match=message):
        mpc.Controller(sys, **BAD_ARGUMENTS[message])


def test_misuse_names_the_fix(sys):
    controller, state = build(sys), sys.state()
    with pytest.raises(kg.ArgumentError, match=r"controller\.init and controller\.step"):
        jax.jit(controller)(state)
    with pytest.raises(kg.ArgumentError, match="no plan to follow"):
        controller.feedback(state)
    with pytest.raises(kg.ArgumentError, match="cost replaces the goal"):
        controller(state, goal=state, cost=costs.effort())
    with pytest.raises(kg.ArgumentError, match="Build a new Controller"):
        controller(state, sys=kg.load("cartpole"))
    with pytest.raises(kg.ArgumentError, match="without time_budget"):
        build(sys, time_budget=1.0).step(None, state)
    with pytest.raises(kg.ArgumentError, match="state must be a State"):
        controller(np.zeros(2), time=time.time())
