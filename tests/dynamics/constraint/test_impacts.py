"""With continuous impacts, derivatives follow the trend, and the motion tends to MuJoCo's."""

import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import stepped

import kinegrad as kg

BOX = """<mujoco><option cone="elliptic" integrator="{}"/>
  <worldbody><geom type="plane" size="1 1 1"/>
  <body pos="0 0 .1" euler="20 10 0"><freejoint/><geom type="box" size=".05 .04 .03"/></body>
  </worldbody></mujoco>"""


@pytest.mark.parametrize("name", ["An elastic ball", "The manual's ball", "A billiard shot"])
@pytest.mark.slow_after(1)
def test_derivatives_follow_the_trend_inside_mujocos_band(name, benchmark):
    impacts = benchmark("dynamics.impacts")
    trend, slopes, *_, is_met = impacts.compare(*impacts.cases()[name], kg.ContinuousImpacts())
    assert is_met
    assert np.abs(slopes - trend).max() > 5
    assert name != "An elastic ball" or trend == pytest.approx(-1, abs=0.02)


@pytest.mark.slow
def test_the_motion_tends_to_mujocos_and_rest_is_the_same():
    m, errors = mujoco.MjModel.from_xml_string(BOX.format("Euler")), []
    for m.opt.timestep in (2e-3, 1e-4):
        sys, steps = (
            kg.load(m).replace(impacts=kg.ContinuousImpacts(substeps=1)),
            round(0.2 / m.opt.timestep),
        )
        ours = kg.rollout(sys, sys.state(), np.zeros((steps, 0))).qpos[-1]
        errors.append(np.abs(ours - stepped(m, mujoco.MjData(m), steps).qpos).max())
    assert errors[1] < min(errors[0] / 5, 1e-3)
    resting = stepped(m, mujoco.MjData(m), 20_000)
    assert_allclose(kg.step(sys, kg.State.from_mujoco(sys, resting)).qvel, 0, atol=1e-8)


@pytest.mark.slow
def test_substeps_in_flight_are_shorter_steps_of_runge_kutta():
    m = mujoco.MjModel.from_xml_string(BOX.format("RK4"))
    sys, d = kg.load(m).replace(impacts=kg.ContinuousImpacts(substeps=2)), mujoco.MjData(m)
    d.qvel, m.opt.timestep = np.arange(6), 0.001
    assert_allclose(
        kg.step(sys, kg.State.from_mujoco(sys, d)).qpos, stepped(m, d, 2).qpos, atol=1e-12
    )
    assert np.isfinite(kg.linearize(sys, sys.state())[0]).all()


def test_bad_options_are_refused():
    with pytest.raises(kg.ArgumentError, match="substeps"):
        kg.ContinuousImpacts(substeps=0)
    with pytest.raises(kg.ArgumentError, match="ContinuousImpacts"):
        kg.load("hopper").replace(impacts=True)
    with pytest.raises(kg.ModelError, match="impacts=None"):
        kg.to_spec(kg.load("hopper").replace(impacts=kg.ContinuousImpacts()))
