"""One entry in a table is all that a new type of actuator needs."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import assert_state_equals, stepped

import kinegrad as kg
from kinegrad.dynamics.model.enums import BiasType, GainType, TrnType
from kinegrad.dynamics.smooth.actuation import actuator_types, transmissions
from kinegrad.dynamics.smooth.actuation.actuator_types import coefficients

MASS, TIMESTEP = 2.0, 0.01


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    """Kernels are cached by the package's source, which does not include these entries."""
    monkeypatch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path))


def slider(actuators):
    return mujoco.MjModel.from_xml_string(f"""<mujoco>
        <option timestep="{TIMESTEP}" integrator="implicitfast" gravity="0 0 0"/>
        <worldbody><body name="b"><joint name="j" type="slide"/><geom size=".1" mass="{MASS}"/>
        <site name="s"/></body></worldbody><actuator>{actuators}</actuator></mujoco>""")


def test_a_nonlinear_gain_and_bias_are_integrated_implicitly_and_differentiated(monkeypatch):
    m = slider("""<motor joint="j"/>
        <general joint="j" gaintype="user" gainprm="3" biastype="user" biasprm="5"/>""")
    with pytest.raises(kg.UnsupportedError, match='gaintype="user"'):
        kg.load(m)
    monkeypatch.setitem(
        actuator_types.GAINS,
        GainType.USER,
        lambda group: coefficients(group.prm[:, 0] * jnp.cos(group.length) / group.velocity),
    )
    monkeypatch.setitem(
        actuator_types.BIASES,
        BiasType.USER,
        lambda group: coefficients(0.0, per_velocity=-group.prm[:, 0] * group.velocity**2),
    )
    sys, x, ctrl = kg.load(m), 0.4, np.array([0.3, 0.7])

    def simulated(v):
        return kg.step(sys, sys.state(qpos=[x], qvel=v[None]), ctrl).qvel[0]

    def closed_form(v):
        force = ctrl[0] + 3 * np.cos(x) / v * ctrl[1] - 5 * v**3
        damping = 3 * np.cos(x) / v**2 * ctrl[1] + 15 * v**2
        return v + TIMESTEP * force / (MASS + TIMESTEP * damping)

    v = jnp.array(1.5)
    assert_allclose(jax.value_and_grad(simulated)(v), jax.value_and_grad(closed_form)(v), 1e-12)


def test_activations_of_several_types_match_mujoco():
    muscle = '<general joint="j" dyntype="muscle" dynprm=".03 .08"/>'
    m = slider(muscle + '<general joint="j" dyntype="filterexact" dynprm=".05"/>' + muscle)
    d = mujoco.MjData(m)
    d.act, d.ctrl = [0.2, 0.4, 0.7], [0.9, -0.5, 0.1]
    sys = kg.load(m)
    assert_state_equals(kg.step(sys, kg.State.from_mujoco(sys, d)), stepped(m, d))


def test_a_new_transmission_loads_and_moves_its_joints(monkeypatch):
    def lever(model, configuration, kin, ids):
        return transmissions.Transmissions(4 * configuration.qpos, jnp.full((1, 1), 4.0))

    law = transmissions.TransmissionLaw(lever)
    monkeypatch.setitem(transmissions.TRANSMISSIONS, TrnType.SITE, law)
    sys = kg.load(slider('<general site="s" biastype="affine" biasprm="0 -3"/><motor joint="j"/>'))
    after = kg.step(sys, sys.state(qpos=[0.1]), [0.5, 0.2])
    assert_allclose(after.qvel, TIMESTEP * (4 * (0.5 - 3 * 0.4) + 0.2) / MASS, 1e-12)
