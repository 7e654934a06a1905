"""`Controller.tunables` and `tune`, and the weights of the default cost."""

import jax
import numpy as np
import pytest

import kinegrad as kg
from kinegrad import constraints, costs, mpc
from kinegrad.control.mpc.closed_loop import dispatch


def offset(sys, state, ctrl, params):
    return state.qpos[0] - params["place"][0] - params["count"]


def pendulum_task(angle=1.0, weight=2.0, place=0.5, limit=4.0):
    posture = costs.posture([angle], weight)
    own = costs.residual(offset, {"place": np.array([place]), "count": 0})
    cost = posture + own + costs.effort(0.01)
    return {
        "cost": cost,
        "final_cost": costs.posture([angle], 50.0),
        "constraints": constraints.joint_bounds(-limit, limit),
    }


def test_tuning_equals_giving_those_values_and_compiles_nothing(monkeypatch):
    sys = kg.load("pendulum")
    tuned, given = (mpc.Controller(sys, 10, **pendulum_task()) for _ in range(2))
    first = tuned(sys.state())
    given(sys.state())
    monkeypatch.setattr(dispatch, "compiled", None)
    tuned.tune({"posture.target": [0.3], "posture.weight": 7})
    tuned.tune({"posture.target": [-0.2], "offset.params.place": [-0.4]})
    tuned.tune({"constraints.joint_bounds.low": -0.01, "constraints.joint_bounds.high": 0.01})
    assert tuned.tunables["posture.target"] == -0.2
    state = sys.state(time=0.01)
    ctrl = tuned(state)
    np.testing.assert_array_equal(ctrl, given(state, **pendulum_task(-0.2, 7.0, -0.4, 0.01)))
    assert ctrl < 0 < first
    tuned.reset()
    assert tuned.tunables["posture.weight"] == 7


def test_the_names_of_a_task():
    sys = kg.load("arm")
    path = costs.reference([0, 1], [[0, 0, 1], [0, 1, 1]])
    cost = (
        costs.reach("tool", path)
        + costs.reach("tool", [1, 0, 0])
        + costs.upright("tool")
        + costs.state(sys.state())
    )
    final = costs.reach("tool", path) + costs.upright("tool", toward=[1, 0, 0])
    limits = [constraints.clearance([0, 0, 1], 0.1)]
    controller = mpc.Controller(sys, cost=cost, final_cost=final, constraints=limits, max_speed=2)
    assert " ".join(controller.tunables) == (
        "reach.weight reach.target.times reach.target.values reach_2.weight reach_2.target "
        "upright.weight upright.axis upright.toward state.weight state.position_weight "
        "state.velocity_weight state.target.qpos state.target.qvel final.reach.weight "
        "final.upright.weight final.upright.toward constraints.clearance.center "
        "constraints.clearance.radius max_speed"
    )
    before = controller.tunables
    for values, message in [
        ({"reach.wieght": 1}, "reach.weight"),
        ({"reach.weight": -1}, "at least 0"),
        ({"reach_2.target": 1.0}, "shape"),
        ({"reach.weight": 5, "reach_2.target": [0, np.nan, 0]}, "finite"),
        ({"reach.target.times": [1, 1]}, "increasing"),
        ({"upright.axis": [0, 0, 0]}, "not zero"),
        ({"max_speed": np.zeros(sys.nv)}, "above 0"),
        ([1], "dictionary"),
    ]:
        with pytest.raises(kg.ArgumentError, match=message):
            controller.tune(values)
    np.testing.assert_equal(controller.tunables, before)


def test_a_walk_has_one_command_and_one_gait_for_all_its_terms():
    sys = kg.load("quadruped")
    controller = mpc.Controller(sys, cost=costs.walking(sys))
    controller.tune({"walking.velocity": [0.1, 0.2], "walking.turn": 0.3, "walking.lift": 0.04})
    expected = costs.walking(sys, (0.1, 0.2), 0.3, lift=0.04)
    np.testing.assert_equal(*map(jax.tree.leaves, (controller._task().options["cost"], expected)))


def test_weights_scale_the_parts_of_the_default_cost():
    sys = kg.load("pendulum")
    state, goal = sys.state(qpos=[0.3], qvel=[1.0]), sys.state(qpos=[0.0])

    def plan(**weights):
        return mpc.plan(sys, state, 10, goal=goal, weights=weights)

    usual, doubled = plan(), plan(position=2, velocity=2, effort=2, limits=2)
    np.testing.assert_allclose(doubled.cost, 2 * usual.cost, rtol=1e-5)
    assert np.abs(plan(effort=1e6).controls).max() < 0.5 * np.abs(usual.controls).max()
    assert plan(final=0).terms["final state"] == 0

    controller = mpc.Controller(sys, 10, goal=goal, max_iterations=50, weights={"velocity": 30})
    controller.tune({"effort.weight": 100})
    np.testing.assert_allclose(controller(state), plan(velocity=30, effort=100).controls[0], 1e-3)
    for weights, message in (({"efort": 1}, "effort"), ({"effort": -1}, "at least 0")):
        with pytest.raises(kg.ArgumentError, match=message):
            plan(**weights)
    with pytest.raises(kg.ArgumentError, match="default cost"):
        mpc.Controller(sys, cost=costs.effort(), weights={"effort": 2})
