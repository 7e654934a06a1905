"""Derivatives against finite differences of MuJoCo, and against each other."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from oracle import ARMS, centred_jacobians, converged, named_model, stepped
from random_models import random_data, random_model

import kinegrad as kg
from kinegrad.dynamics.model.parameters import FIELDS, OPTIONS


def assert_jacobians_match(m, d):
    sys = kg.load(m)
    found = kg.linearize(sys, kg.State.from_mujoco(sys, d), d.ctrl)
    for ours, theirs in zip(found, centred_jacobians(m, d), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.slow_after(2)
def test_jacobians_of_random_trees(seed):
    m = converged(random_model(seed, coupled=seed >= 6))
    for k in range(3):
        assert_jacobians_match(m, random_data(m, k, spread=0.1 if m.neq else 0.5))


@pytest.mark.parametrize("integrator", ["implicit", "implicitfast"])
@pytest.mark.slow
def test_jacobians_with_spatial_tendons(integrator):
    m = converged(random_model(len(integrator), integrator, coupled="spatial"))
    for k in range(3):
        assert_jacobians_match(m, random_data(m, k, spread=0.1))


@pytest.mark.parametrize("name", [*ARMS, "quadrotor"])
def test_jacobians_of_robots(name):
    m = named_model(name)
    for k, spread in enumerate([0.01, 1.5]):
        d = random_data(m, k, spread)
        # Differences lose their digits if a saturated servo spins a light wrist at 500 rad/s.
        d.xfrc_applied, d.qvel = 0, 0.1 * d.qvel
        d.ctrl = d.qpos + 0.01 if name in ARMS else 1 + np.arange(m.nu)
        assert_jacobians_match(m, d)


def test_jacobians_at_rest_at_the_identity_rotation_and_at_a_control_limit():
    m = named_model("quadrotor")
    sys, d, a, b = kg.load(m), mujoco.MjData(m), np.zeros((12, 12)), np.zeros((12, 4))
    mujoco.mjd_transitionFD(m, d, 1e-6, True, a, b, None, None)  # one-sided at the limit
    found = kg.linearize(sys, sys.state(), np.zeros(4))
    np.testing.assert_allclose(np.hstack(found), np.hstack([a, b]), rtol=0, atol=1e-6)


def score(state):
    return jnp.sum(jnp.sin(state.qvel)) + jnp.sum(state.qpos**3) + jnp.sum(state.act**2)


def edited_score(m, d, name, change, steps):
    m = copy.copy(m)
    owner = m.opt if name in OPTIONS else m
    setattr(owner, name, getattr(owner, name) + change)
    for field in (m.body_quat, m.body_iquat, m.site_quat, m.jnt_axis):
        field /= np.linalg.norm(field, axis=1, keepdims=True)
    mujoco.mj_setConst(m, mujoco.MjData(m))
    return float(score(stepped(m, d, steps)))


@pytest.mark.parametrize(("seed", "coupled"), [(3, False), (4, False), (10, "spatial")])
@pytest.mark.slow_after(1)
def test_every_parameter_gradient_equals_differences_of_edited_models(seed, coupled):
    m, rng, steps = converged(random_model(seed, coupled=coupled)), np.random.default_rng(seed), 3
    sys, d = kg.load(m), random_data(m, 1)
    start, ctrls = kg.State.from_mujoco(sys, d), np.tile(d.ctrl, (steps, 1))
    names = [name for name in FIELDS if not name.endswith(("invweight0", "acc0"))]

    def of_system(sys):
        return score(kg.rollout(sys, start, ctrls)[-1])

    whole = jax.grad(of_system)(sys)
    values = {name: getattr(sys, name) for name in names}
    replaced = jax.grad(lambda values: of_system(sys.replace(**values)))(values)
    for name in names:
        direction = rng.normal(size=values[name].shape)
        if name.startswith("body_"):
            direction[0] = 0  # the world
        if name.endswith(
            (
                "frictionloss",
                "armature",
                "damping",
                "gravcomp",
                "density",
                "viscosity",
                "delay",
                "fluid",
            )
        ):
            direction *= values[name] != 0  # MuJoCo decides when it compiles that these are off
        if "solimp" in name:
            direction[:, 4] *= values[name][:, 4] > 1  # a power is at least 1
        if name in ("actuator_gainprm", "actuator_biasprm", "actuator_gear"):
            direction *= np.asarray(values[name] != 0) * rng.normal()
        if name == "eq_data":
            direction[:, 6:10] = 0  # a unit quaternion, which MuJoCo does not normalise
        h = 1e-5 if name.endswith(("pos", "quat")) else 1e-7  # MuJoCo ignores frames moved by 1e-6
        ends = [edited_score(m, d, name, size * direction, steps) for size in (h, -h)]
        expected = (ends[0] - ends[1]) / (2 * h)
        np.testing.assert_allclose(
            np.sum(replaced[name] * direction), expected, 1e-5, 1e-6, err_msg=name
        )
        np.testing.assert_allclose(getattr(whole, name), replaced[name], 1e-8, 1e-9, err_msg=name)


def test_parameters_that_were_zero_at_load_have_their_gradient():
    sys = kg.load("cartpole")
    start, ctrls = sys.state(qpos=[0.1, 1], qvel=[0.5, -1]), np.ones((5, 1))

    def of_system(sys):
        return score(kg.rollout(sys, start, ctrls)[-1])

    gradient = jax.grad(of_system)(sys)
    for name in ("dof_frictionloss", "jnt_stiffness", "dof_armature", "jnt_pos"):
        nudged = of_system(sys.replace(**{name: getattr(sys, name) + 1e-7}))
        expected = (nudged - of_system(sys)) / 1e-7
        assert abs(expected) > 1e-3
        np.testing.assert_allclose(getattr(gradient, name).sum(), expected, 1e-4, err_msg=name)


def rollout_loss(seed, bodies):
    """A scalar function of three numbers that move the state, the controls and the masses."""
    m, rng = converged(random_model(seed, bodies=bodies, actuators=2)), np.random.default_rng(0)
    sys = kg.load(m)
    start = kg.State.from_mujoco(sys, random_data(m, 0, spread=1))
    dq, ctrls = rng.normal(size=m.nq), rng.normal(size=(3, m.nu))

    def loss(x, by_steps=False):
        heavier = sys.replace(body_mass=sys.body_mass * (1 + x[2]))
        state = start.replace(qpos=start.qpos + x[0] * dq, qvel=start.qvel * (1 + x[1]))
        if not by_steps:
            return score(kg.rollout(heavier, state, ctrls + x[1])[-1])
        scan = jax.lax.scan(lambda s, u: (kg.step(heavier, s, u), None), state, ctrls + x[1])
        return score(scan[0])

    assert stepped(m, random_data(m, 0, spread=1)).nefc, "no constraint is active"
    return loss


@pytest.mark.parametrize("seed", [12, 5, pytest.param(4, marks=pytest.mark.long)])
@pytest.mark.slow_after(1)
def test_modes_and_paths_agree_up_to_second_derivatives(seed, use_xla):
    loss, x = rollout_loss(seed, bodies=(2,)), np.zeros(3)
    gradient = jax.jit(jax.grad(loss))
    first, second = gradient(x), jax.jit(jax.hessian(loss))(x)
    np.testing.assert_allclose(jax.jit(jax.jacfwd(loss))(x), first, 1e-9)
    differences = [(gradient(x + h) - gradient(x - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(second, differences, 1e-5, 1e-6)
    if seed == 4:
        np.testing.assert_allclose(jax.jit(jax.jacrev(jax.grad(loss)))(x), second, 1e-8)
        stepwise = jax.jit(jax.hessian(lambda x: loss(x, by_steps=True)))(x)
        np.testing.assert_allclose(stepwise, second, 1e-8)
    use_xla()
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(x), first, 1e-9)
    if seed == 4:
        np.testing.assert_allclose(jax.jit(jax.hessian(loss))(x), second, 1e-8)


@pytest.mark.slow
def test_linearize_is_itself_differentiable():
    sys = kg.load("cartpole")

    def jacobian(qpos):
        return jnp.hstack(kg.linearize(sys, sys.state(qpos=qpos, qvel=[1, 2]), [3]))

    qpos, direction = np.array([2.01, 1.0]), np.array([0.3, 1.0])  # past the rail's end
    expected = (jacobian(qpos + 1e-6 * direction) - jacobian(qpos - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(jax.jacrev(jacobian)(qpos) @ direction, expected, atol=1e-6)


@pytest.mark.slow
def test_gradients_of_the_acceleration_and_to_applied_forces_and_mocap():
    m = converged(random_model(9, "implicitfast"))
    sys, d, rng = kg.load(m), random_data(m, 0), np.random.default_rng(0)
    assert m.nmocap

    def of_state(state):
        after = kg.step(sys, state)
        return score(after) + after.qacc_warmstart.sum() / 100

    gradient = jax.grad(of_state, allow_int=True)(kg.State.from_mujoco(sys, d))
    for name in ("qvel", "xfrc_applied", "qfrc_applied", "mocap_quat"):
        direction, ends = rng.normal(size=getattr(d, name).shape), []
        for size in (1e-6, -1e-6):
            moved = copy.copy(d)
            getattr(moved, name)[:] += size * direction
            after = stepped(m, moved)
            ends.append(score(after) + after.qacc.sum() / 100)
        expected = (ends[0] - ends[1]) / 2e-6
        np.testing.assert_allclose(np.sum(getattr(gradient, name) * direction), expected, 1e-5)


@pytest.mark.slow
def test_gradient_of_sharded_rollouts():
    sys, ctrls = kg.load("cartpole"), np.random.default_rng(0).normal(size=(4, 5, 1))
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    batch = jax.vmap(lambda sys, u: score(kg.rollout(sys, sys.state(), u)[-1]), (None, 0))
    sharded = jax.shard_map(batch, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))

    def gradient(f):
        return jax.jit(jax.grad(lambda b: f(sys.replace(dof_damping=b), ctrls).sum()))(np.ones(2))

    np.testing.assert_allclose(gradient(sharded), gradient(batch), 1e-10)
