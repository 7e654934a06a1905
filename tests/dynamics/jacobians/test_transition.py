"""`linearize` against finite differences of MuJoCo, and against the Jacobian of `step`."""

import dataclasses

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from oracle import centred_jacobians, exact, stepped
from random_models import random_data, random_model

import kinegrad as kg
from kinegrad.dynamics.jacobians import transition
from kinegrad.dynamics.model import manifold, mechanisms

# The wide margin makes contacts with the floor, with a mocap body, within a tree and between trees.
# The two arms of the carriage have different origins, and the puck is on a body without a joint.
TANGLE = """<mujoco><option integrator="{integrator}" cone="{cone}" impratio="2"/>
  <default><geom size=".05" margin=".15" solref=".05 1" solimp=".5 .9 .6" condim="{condim}"/>
    <joint damping=".2" armature=".01"/></default>
  <worldbody><geom name="floor" type="plane" size="1 1 1"/>
    <body mocap="true" pos=".1 .25 .3"><geom/></body>
    <body pos="0 0 .2"><joint type="slide" axis="1 0 .3"/><geom/>
      <body pos=".2 0 0"><joint name="arm" axis=".1 1 .2" pos=".02 0 .03"/><geom pos=".03 0 0"/>
        <body pos=".1 .1 0"><joint type="ball" pos="0 .02 0"/><joint type="slide" axis="0 1 1"/>
          <geom name="tip" pos=".02 .03 0"/></body></body>
      <body pos="0 -.2 0"><joint axis="1 0 0"/><joint axis="0 .2 1"/><geom pos=".1 0 0"/></body>
    </body>
    <body pos=".3 -.2 .25"><freejoint/><geom pos="0 .01 .02"/>
      <body pos="0 0 .15"><joint axis="1 1 0" range="-1 1"/><geom pos=".04 0 0"/>
        <body pos="-.1 .1 0"><geom/></body></body></body></worldbody>
  <contact><pair geom1="floor" geom2="tip" condim="{condim}" margin=".4" solref=".06 .9"
    solreffriction=".1 1" friction=".6 .5 .02 .01 .01"/></contact>
  <actuator><position joint="arm" kp="5" kv=".3" timeconst=".05"/></actuator></mujoco>"""

# Convex shapes on terrain and on each other. Against the wall, the moving geom is the first.
HEAP = """<mujoco><asset>
    <hfield name="h" nrow="2" ncol="2" size="1 1 .02 .1" elevation="0 .2 .1 1"/>
    <mesh name="m" vertex=".1 0 -.05  -.1 .1 -.05  -.1 -.1 -.05  0 .02 .1"/></asset>
  <worldbody><geom type="hfield" hfield="h"/><geom type="box" size=".1 .3 .3" pos="-.17 0 0"/>
    <body pos="0 0 .05"><freejoint/><geom type="ellipsoid" size=".08 .06 .05"/></body>
    <body pos=".12 0 .05"><freejoint/><geom type="cylinder" size=".05 .05"/></body>
    <body pos=".05 0 .14"><freejoint name="top"/><geom type="mesh" mesh="m"/></body></worldbody>
  <actuator><motor joint="top"/></actuator></mujoco>"""


def tangle(integrator="Euler", cone="pyramidal", condim=3):
    xml = TANGLE.format(integrator=integrator, cone=cone, condim=condim)
    return exact(mujoco.MjModel.from_xml_string(xml))


def tangled_data(m, seed):
    d = random_data(m, seed, spread=0.05)
    d.mocap_pos[:] = m.body_pos[1]
    return d


def stacked_states(sys, datas):
    return jax.tree.map(lambda *x: jnp.stack(x), *(kg.State.from_mujoco(sys, d) for d in datas))


def batched_jacobians(sys, states):
    return np.concatenate(jax.vmap(kg.linearize, (None, 0))(sys, states), -1)


def jacobian_of_step(sys, state):
    s, nominal = sys.structure, kg.step(sys, state)

    def deviation(x):
        start = manifold.move(s, state, x[: -sys.nu])
        return manifold.difference(s, kg.step(sys, start, state.ctrl + x[-sys.nu :]), nominal)

    return jax.jit(jax.jacfwd(deviation))(jnp.zeros(2 * sys.nv + sys.na + sys.nu))


@pytest.mark.parametrize(
    "options",
    [("implicitfast", "pyramidal", 3), ("Euler", "elliptic", 6), ("implicit", "pyramidal", 4)],
)
@pytest.mark.slow_after(1)
def test_every_kind_of_contact_in_lanes_that_diverge(options):
    m = tangle(*options)
    sys, datas = kg.load(m), [tangled_data(m, seed) for seed in range(5)]
    assert transition.is_supported(sys.structure)
    assert len({stepped(m, d).ncon for d in datas}) > 1
    roots = m.body_rootid[m.geom_bodyid[stepped(m, datas[0]).contact.geom]]
    assert {(0, 2), (1, 2), (2, 2), (2, 6)} <= {tuple(sorted(pair)) for pair in roots.tolist()}
    for found, d in zip(batched_jacobians(sys, stacked_states(sys, datas)), datas, strict=True):
        np.testing.assert_allclose(found, np.hstack(centred_jacobians(m, d)), 1e-6, 1e-6)


@pytest.mark.parametrize(
    "name", ["tangle", "softened", "heap", "implicitfast", "implicit", "explicit"]
)
@pytest.mark.slow
def test_linearize_equals_the_jacobian_of_step_to_rounding(name):
    if name in ("tangle", "softened"):
        d = tangled_data(m := tangle(cone="elliptic", condim=6), 0)
    elif name == "heap":
        d = random_data(m := mujoco.MjModel.from_xml_string(HEAP), 0, 0.003)
        assert {(0, 2), (0, 3), (2, 1), (2, 3), (3, 4)} <= {*map(tuple, stepped(m, d).contact.geom)}
    elif name == "explicit":
        d = random_data(m := random_model(6, "Euler", coupled=True, eulerdamp="disable"), 0, 0.1)
    else:
        d = random_data(m := random_model(7, name, coupled="spatial"), 0, 0.1)
    sys = kg.load(m)
    if name == "softened":
        sys = sys.replace(softening=kg.Softening(derivatives_only=True, impedance_slope=False))
    state = kg.State.from_mujoco(sys, d)
    scale = np.ones(m.nq)
    scale[sys.structure.topology.quat_qpos] = 1.3  # a quaternion need not have unit length
    state = state.replace(qpos=scale * state.qpos)
    found = np.hstack(kg.linearize(sys, state))
    np.testing.assert_allclose(found, jacobian_of_step(sys, state), 1e-9, 1e-10)


def test_the_gyroscopic_damping_of_a_tumbling_body_does_not_depend_on_its_place():
    m = mujoco.MjModel.from_xml_string("""<mujoco><option integrator="implicitfast" timestep=".01"/>
      <worldbody><body><freejoint/><geom type="box" size=".1 .2 .3" pos=".05 0 .02"/></body>
      </worldbody></mujoco>""")
    sys, d = kg.load(m), random_data(m, 0)
    d.qvel[3:] = 10, -20, 15
    found = kg.linearize(sys, kg.State.from_mujoco(sys, d))[0]
    np.testing.assert_allclose(found, centred_jacobians(m, d)[0], 1e-7, 1e-7)


@pytest.mark.slow
def test_float32_and_xla_agree_with_differences(use_xla):
    d = tangled_data(m := tangle(), 1)
    expected = np.hstack(centred_jacobians(m, d))

    def jacobians():
        sys = kg.load(m)
        return np.hstack(kg.linearize(sys, kg.State.from_mujoco(sys, d)))

    with jax.enable_x64(False):
        np.testing.assert_allclose(jacobians(), expected, atol=1e-4 * np.abs(expected).max())
    use_xla()
    np.testing.assert_allclose(jacobians(), expected, 1e-6, 1e-6)


@pytest.mark.slow
def test_the_jacobians_have_a_derivative_in_a_fluid_that_they_leave_out():
    sys = kg.load("cartpole")
    state = sys.state(qpos=[0.1, 1], qvel=[0.5, -1])
    along_viscosity = dataclasses.replace(jax.tree.map(jnp.zeros_like, sys), viscosity=jnp.ones(()))
    a, found = jax.jvp(lambda sys: kg.linearize(sys, state)[0], (sys,), (along_viscosity,))
    expected = (kg.linearize(sys.replace(viscosity=1e-5), state)[0] - a) / 1e-5
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(found, expected, 1e-4, 1e-8)


@pytest.mark.slow
def test_a_small_scene_that_is_solved_by_islands():
    balls = "".join(
        f'<body pos="{0.195 * k + (k > 2)} {0.01 * k} .098"><freejoint/><geom size=".1"/></body>'
        for k in range(5)
    )
    xml = f'<mujoco><worldbody><geom type="plane" size="1 1 1"/>{balls}</worldbody></mujoco>'
    d = random_data(m := exact(mujoco.MjModel.from_xml_string(xml)), 0, 1e-4)
    sys, d.qvel = kg.load(m), 0.1 * d.qvel
    assert mechanisms.is_split(sys.structure)
    assert transition.is_supported(sys.structure)
    assert stepped(m, d).ncon == 8
    found = kg.linearize(sys, kg.State.from_mujoco(sys, d))[0]
    np.testing.assert_allclose(found, centred_jacobians(m, d, 1e-7)[0], 1e-6, 1e-6)
