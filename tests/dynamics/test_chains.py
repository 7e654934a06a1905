"""Long chains, whose dense mass matrices are factored in loops."""

import jax
import mujoco
import numpy as np
import pytest
from oracle import assert_state_equals, centred_jacobians, converged, stepped

import kinegrad as kg


def chain(joints):
    spec = mujoco.MjSpec()
    body = spec.worldbody
    for k in range(joints):
        body = body.add_body(pos=[0.01, 0, -0.1])
        body.add_joint(axis=np.eye(3)[k % 3], range=[-20, 20], armature=0.01, damping=0.1)
        body.add_geom(size=[0.03, 0, 0], pos=[0, 0.01, -0.05])
    m = converged(spec.compile())
    d = mujoco.MjData(m)
    d.qpos, d.qvel = np.random.default_rng(0).normal(0, 0.2, (2, joints))
    return m, d


@pytest.mark.slow
def test_a_chain_of_40_joints_with_some_at_their_limits():
    m, d = chain(40)
    sys, expected = kg.load(m), stepped(m, d)
    start = kg.State.from_mujoco(sys, d)
    assert expected.nefc
    _, pull = jax.vjp(lambda qvel: kg.step(sys, start.replace(qvel=qvel)).qvel, start.qvel)
    assert_state_equals(kg.step(sys, start), expected)
    weights = np.cos(np.arange(m.nv))
    slopes = centred_jacobians(m, d)[0][m.nv :, m.nv :]
    np.testing.assert_allclose(pull(weights)[0], weights @ slopes, rtol=0, atol=1e-6)
