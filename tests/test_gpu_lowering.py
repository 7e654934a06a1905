"""Every public path lowers for CUDA in float32, and leaves no matrix product to TF32.

Unless a product asks for the highest precision, an NVIDIA GPU rounds its factors to 10 bits.
"""

import re

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import kinegrad as kg
from kinegrad import apg, constraints, costs, envs, filters, mpc, sysid

ROBOT = """<mujoco><worldbody><geom name="floor" type="plane" size="1 1 1"/>
    <body name="upper" pos="0 0 .3"><joint name="a" axis="0 1 0" damping=".1" range="-90 90"/>
    <geom size=".05" pos=".2 0 0" contype="0" conaffinity="0"/>
    <body name="lower" pos=".2 0 0"><joint name="b" type="ball" damping=".1"/>
    <geom name="ball" size=".05" pos=".2 0 0"/><site name="tip" pos=".2 0 0"/></body></body>
    </worldbody><actuator><motor joint="a" ctrlrange="-9 9"/>
    <motor joint="b" gear="0 1 0" ctrlrange="-9 9"/></actuator>
    <sensor><framepos objtype="site" objname="tip"/><accelerometer site="tip"/></sensor></mujoco>"""


@pytest.fixture(autouse=True)
def _single_precision():
    with jax.enable_x64(False):
        yield


def tf32_products(module):
    products = re.findall(r"stablehlo\.dot_general.*", module)
    return [line for line in products if "f32>" in line and "HIGHEST, HIGHEST" not in line]


def for_cuda(fn, *args):
    module = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert "kinegrad" not in " ".join(re.findall(r"custom_call @(\w+)", module))
    return module


def test_a_plain_product_is_found():
    assert tf32_products(for_cuda(lambda x: x @ x, np.eye(2, dtype=np.float32)))


def planned(solver=None, **options):
    def plan(sys, state):
        built = {name: make(sys) for name, make in options.items()}
        result = mpc.plan(sys, state, 4, substeps=2, solver=solver or mpc.ILQR(), **built)
        return result.cost, result.control(state), result.terms, result.states.qpos

    return plan


def every_cost(sys):
    goal, point = sys.state(), (0.3, 0.0, 0.2)
    terms = [
        *(costs.state(goal), costs.posture(goal.qpos), costs.effort(), costs.joint_velocity()),
        *(costs.reach("tip", point), costs.height("tip", 0.2), costs.upright("lower")),
        *(costs.orientation("tip", (1, 0, 0, 0)), costs.center_of_mass(point)),
        *(costs.velocity("tip", local=True), costs.angular_velocity("tip", local=True)),
        *(costs.center_of_mass_velocity(), costs.capture_point(["tip"]), costs.gait(["tip"], [0])),
        *(costs.distance("floor", "ball"), costs.robust(costs.separation(0.1), 0.1)),
    ]
    return sum(terms[1:], terms[0])


def every_constraint(sys):
    return [
        *(constraints.goal(sys.state()), constraints.reach("tip", (0.3, 0, 0.2))),
        *(constraints.clearance((1, 0, 0), 0.1), constraints.separation(0.01)),
        *(constraints.joint_bounds(joints=["a"]), constraints.speed_bounds(2.0)),
    ]


def controlled(sys, state):
    controller = mpc.Controller(sys, 4, substeps=2, latency=0.002)
    return controller.step(controller.init(state), state)


def filtered(kind, method="run", **options):
    def run(sys, state):
        estimator = kind(sys, noise=0.01, params=[sysid.param("dof_damping")], **options)
        belief, ctrls, readings = estimator.start(state), jnp.ones((2, 2)), jnp.ones((2, 6))
        belief = estimator.update(estimator.predict(belief, ctrls[0]), readings[0])
        belief = estimator.step(belief, ctrls[0], readings[0])
        result = getattr(estimator, method)(belief, ctrls, readings)
        return result, belief.std, estimator.system(belief).dof_damping

    return run


def queried(sys, state):
    kinds = ("position", "orientation", "velocity", "angular_velocity")
    return (
        [getattr(kg, f"body_{kind}")(sys, state, "lower") for kind in kinds],
        [getattr(kg, f"site_{kind}")(sys, state, "tip") for kind in kinds],
        (kg.center_of_mass(sys, state), kg.center_of_mass_velocity(sys, state)),
        (kg.contacts(sys, state).force, kg.geom_distance(sys, state, "floor", "ball")),
        (kg.mass_matrix(sys, state.qpos), kg.read_sensors(sys, state)),
        kg.inverse_dynamics(sys, state.qpos, state.qvel, state.qvel),
    )


def stepped_env(sys, state):
    env = envs.Env(sys, reward=lambda sys, t: t.forces.contact.sum(), substeps=2)
    return env.step(env.reset(jax.random.key(0)).replace(state=state), state.ctrl).reward


def differentiated(path):
    def total(sys, state, qvel):
        leaves = jax.tree.leaves(path(sys, state.replace(qvel=qvel)))
        return sum(x.sum() for x in leaves if jnp.issubdtype(x.dtype, jnp.floating))

    return lambda sys, state: jax.grad(total, 2)(sys, state, state.qvel)


def rolled(sys, state):
    return kg.rollout(sys.replace(body_mass=sys.body_mass + state.qvel[0]), state, jnp.ones((2, 2)))


PATHS = {
    "plan": planned(),
    "EKF": filtered(filters.EKF, "smooth"),
    "step and linearize": lambda sys, state: kg.linearize(sys, kg.step(sys, state)),
    "rollout gradient": differentiated(rolled),
    "queries": differentiated(queried),
    "costs": differentiated(lambda sys, state: every_cost(sys)(sys, state)),
    "constraints": lambda sys, state: [each(sys, state) for each in every_constraint(sys)],
    "constrained plan gradient": differentiated(planned(constraints=every_constraint)),
    "Shooting": planned(mpc.Shooting(points=2)),
    "MPPI": planned(mpc.MPPI(samples=8, points=2)),
    "CEM": planned(mpc.CEM(samples=8, points=2)),
    "controller": controlled,
    "UKF": filtered(filters.UKF, "smooth"),
    "MHE": filtered(filters.MHE, horizon=2),
    "Env gradient": differentiated(stepped_env),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.long] * x.startswith("constrained")) for x in PATHS]
)
def test_a_traced_path_lowers_for_cuda_at_full_precision(name):
    sys = kg.load(mujoco.MjSpec.from_string(ROBOT))
    module = for_cuda(lambda state: PATHS[name](sys, state), sys.state())
    assert not tf32_products(module)


def trained():
    env, method = envs.create("pendulum"), apg.SHAC(num_envs=4, horizon=4, hidden=(4,))
    run = apg.train(env, 32, method=method, progress=False)
    apg.evaluate(env, run.policy, 2)


def fed_back():
    sys = kg.load("acrobot")
    controller = mpc.Controller(sys, 4, latency=0.01)
    for time in (0.0, 0.02):
        controller(sys.state(time=time))
        controller.feedback(sys.state(time=time + 0.01))
    controller.plan.control(sys.state())


def identified():
    sys, ctrls = kg.load("acrobot"), np.sin(np.arange(200) / 10)[:, None]
    states = kg.rollout(sys, sys.state(), ctrls)[:-1]
    log = sysid.Log(states.time, states.qpos, states.qvel, ctrls)
    sysid.fit(sys, log, [sysid.param("dof_damping")], max_iterations=2).validate(log)
    sysid.regress(sys, log)
    sysid.regressor(sys, states.qpos, states.qvel, states.qacc_warmstart)


@pytest.mark.slow
@pytest.mark.parametrize("path", [trained, fed_back, identified])
def test_what_an_eager_path_compiles_has_full_precision(path, tmp_path, monkeypatch):
    """These cannot be traced as a whole, so the modules that they compile here stand in."""
    monkeypatch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path / "cache"))
    jax.clear_caches()
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        path()
    finally:
        jax.config.update("jax_dump_ir_to", "")
    modules = {file.name: file.read_text() for file in tmp_path.glob("*.mlir")}
    assert modules
    assert not [name for name, module in modules.items() if tf32_products(module)]
