"""Both phases of Newton's method against MuJoCo, on crowded contacts and from any warm start."""

import jax
import mujoco
import numpy as np
import pytest
from oracle import exact

import kinegrad as kg
from kinegrad.compiler import kernel
from kinegrad.dynamics import forward
from kinegrad.dynamics.constants import resolve
from kinegrad.dynamics.constraint import contact_response, newton
from kinegrad.dynamics.smooth.kinematics import kinematics

FINGER = """<body pos="{x} {y} .12"><joint axis="0 1 0"/>
  <geom type="capsule" size=".03" fromto="0 0 0 {dx} 0 0"/>
  <body pos="{dx} 0 0"><joint axis="0 0 1"/><geom size=".05" pos="{dx} 0 -.03" condim="1"/></body>
</body>"""


def crowd(cone):
    """A floating hand and a ball, which touch each other, themselves and the floor."""
    fingers = "".join(
        FINGER.format(x=x, y=y, dx=-x / 2) for x, y in ((0.15, 0.03), (-0.15, 0.02), (0.1, -0.09))
    )
    return exact(
        mujoco.MjModel.from_xml_string(f"""<mujoco><option cone="{cone}" impratio="30"/>
      <default><joint range="-15 15" frictionloss=".05" armature=".001"/></default>
      <worldbody><geom type="plane" size="1 1 1"/>
        <body pos="0 0 -.05"><freejoint/><geom size=".06" pos="0 .2 .1"/>{fingers}</body>
        <body pos=".02 .11 .04"><freejoint/><geom size=".05" condim="6"/></body>
      </worldbody></mujoco>""")
    )


def solved_states(m, count):
    rng = np.random.default_rng(0)
    for k in range(count):
        d = mujoco.MjData(m)
        mujoco.mj_integratePos(
            m, d.qpos, rng.normal(size=m.nv) * (0.02 + 0.2 * m.dof_armature.astype(bool)), 1
        )
        d.qvel = rng.normal(size=m.nv) * 10.0 ** -(k % 4)
        mujoco.mj_forward(m, d)
        d.qacc_warmstart = d.qacc + rng.normal(size=m.nv) * 100.0 ** (k % 3 - 1)
        yield d


def accelerations(sys, solved):
    """By a kernel of its own, since the cache would not notice a patched constant."""
    states = jax.tree.map(lambda *x: np.stack(x), *(kg.State.from_mujoco(sys, d) for d in solved))
    solve = kernel(lambda sys, state: forward.accelerations(resolve(sys), state)[0][0])
    return np.asarray(jax.vmap(solve, (None, 0))(sys, states))


@pytest.mark.parametrize(
    ("cone", "primal_dual_iterations"),
    [("elliptic", 3), ("pyramidal", 10), ("elliptic", 10), ("pyramidal", 1)],
)
@pytest.mark.slow_after(1)
def test_the_solution_is_mujocos(cone, primal_dual_iterations, monkeypatch):
    monkeypatch.setattr(newton, "_PRIMAL_DUAL_ITERATIONS", primal_dual_iterations)
    m = crowd(cone)
    solved = [*solved_states(m, 120)]
    for d, qacc in zip(solved, accelerations(kg.load(m), solved), strict=True):
        # MuJoCo's own solver stops sooner, so the sharp test is that no applied force is needed.
        np.testing.assert_allclose(qacc, d.qacc, rtol=0, atol=1e-7 * np.abs(d.qacc).max())
        d.qacc = qacc
        mujoco.mj_inverse(m, d)
        assert np.abs(d.qfrc_inverse).max() < 1e-11 * np.abs(d.qfrc_constraint).max()
    geoms = np.concatenate([np.sort(d.contact.geom) for d in solved])
    on_world, on_ball = geoms[:, 0] == 0, geoms[:, 1] == m.ngeom - 1
    for kind in (on_world, on_ball & ~on_world, ~on_ball & ~on_world):
        assert kind.sum() > len(solved) / 2
    assert sum(d.nl for d in solved) > len(solved)


@pytest.mark.slow
def test_the_solve_with_the_hessian_has_the_derivative_of_its_differences():
    """Second derivatives of a step rest on this, through the loops for coupled contacts."""
    sys = kg.load(m := crowd("elliptic"))
    d = max(solved_states(m, 8), key=lambda d: np.count_nonzero(d.contact.geom[:, 0]))
    state, weights = kg.State.from_mujoco(sys, d), np.cos(np.arange(m.nv))
    keys = forward.solution_at(resolve(sys), state)[2]

    @kernel
    def response(sys, qpos):
        model = resolve(sys)
        kin = kinematics(model, forward.configuration_of(state)._replace(qpos=qpos))
        hessian = contact_response.hessian_at(model, kin, state.qvel, d.qacc, keys)
        return weights @ hessian.solve(np.eye(m.nv), weights[::-1])

    direction = 1e-7 * np.sin(np.arange(m.nq))
    expected = (response(sys, d.qpos + direction) - response(sys, d.qpos - direction)) / 2
    np.testing.assert_allclose(jax.grad(response, 1)(sys, d.qpos) @ direction, expected, rtol=1e-5)


@pytest.mark.slow
def test_single_precision_loses_only_its_rounding():
    m = crowd("elliptic")
    solved = [*solved_states(m, 120)]
    with jax.enable_x64(False):
        found = accelerations(kg.load(m), solved)
    errors = [
        np.abs(x - d.qacc).max() / np.abs(d.qacc).max() for x, d in zip(found, solved, strict=True)
    ]
    assert np.median(errors) < 3e-6
    assert max(errors) < 1e-4
