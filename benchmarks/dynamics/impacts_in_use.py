"""Whether `kg.ContinuousImpacts` helps in fitting, planning and training. C MuJoCo is the judge.

python -m benchmarks.dynamics.impacts_in_use
"""

import time
import warnings

import jax
import mujoco
import numpy as np

import kinegrad as kg
from benchmarks.dynamics.impacts import BALL, BILLIARDS, POCKET
from benchmarks.estimators import simulated_arm
from kinegrad import apg, costs, envs, mpc, sysid

SEEDS = range(1000, 1005)
OPTIONS = None, kg.ContinuousImpacts(substeps=1), kg.ContinuousImpacts()


def played(model, data, controls, substeps):
    rows = []
    for data.ctrl in controls:
        rows.append(data.qpos.copy())
        mujoco.mj_step(model, data, substeps)
    return np.array(rows)


def fit_a_bounce(impacts, seed, timestep=1e-4):
    """The error [%] in the damping ratio. The log has a twentieth of the step, like a real one."""
    real, guess = (
        mujoco.MjModel.from_xml_string(BALL.format(gravity=-9.81, solref=f"0.02 {x}"))
        for x in (0.2, 0.3)
    )
    rng, data, real.opt.timestep = np.random.default_rng(seed), mujoco.MjData(real), timestep
    data.qpos = rng.uniform(0.4, 0.8)
    heights = rng.normal(played(real, data, np.zeros((250, 0)), round(0.004 / timestep)), 5e-4)
    unknown = sysid.param("geom_solref", columns=1, shared=True)
    fit = sysid.fit(
        kg.load(guess).replace(impacts=impacts), sysid.Log(np.arange(250) / 250, heights), [unknown]
    )
    return 100 * abs(float(fit.sys.geom_solref[0, 1]) / 0.2 - 1)


def fit_mujocos_bounce(impacts, seed):
    """The same, from a log with the model's own step."""
    return fit_a_bounce(impacts, seed, 0.002)


def fit_a_slide(impacts, seed):
    """The error [%] in the friction."""
    logs = [
        simulated_arm.noisy(x, (seed, k), {"qpos": 5e-4})
        for k, x in enumerate(simulated_arm.throws(0.8, seed=seed))
    ]
    guess = kg.load(simulated_arm.box(0.6)).replace(impacts=impacts)
    fit = sysid.fit(guess, logs, [sysid.param("geom_friction", "box", columns=0)])
    return 100 * abs(fit.values["geom_friction"][0] / 0.8 - 1)


def plan_a_shot(impacts, seed):
    """How far [mm] the ball ends from the pocket, when motors push the cue ball."""
    spec = mujoco.MjSpec.from_string(BILLIARDS)
    spec.bodies[2].name = "ball"
    for joint, name in zip(spec.joints, "xy", strict=False):
        joint.name = name
        spec.add_actuator(trntype=mujoco.mjtTrn.mjTRN_JOINT, target=name)
    model, rng = spec.compile(), np.random.default_rng(seed)
    sys, data = kg.load(model).replace(impacts=impacts), mujoco.MjData(model)
    data.qvel[:2] = 2.0, rng.uniform(-0.2, 0.2)
    final = costs.reach("ball", [*POCKET, 0], 1e4)
    plan = mpc.plan(sys, kg.State.from_mujoco(sys, data), cost=costs.effort(0.01), final_cost=final)
    played(model, data, np.asarray(plan.controls), plan.substeps)
    return 1e3 * np.linalg.norm(data.qpos[2:] + np.array([0.5, 0]) - POCKET)


def plan_a_hop(impacts, seed):
    """The cost of the hopper's motion over 0.5 s."""
    model = mujoco.MjModel.from_xml_path(str(kg.builtin_models()["hopper"]))
    exact, data = kg.load(model), mujoco.MjData(model)
    data.qvel = np.random.default_rng(seed).normal(0, 0.2, model.nv)
    cost = costs.velocity("torso", [1.5, 0, 0]) + costs.upright("torso", 10.0) + costs.effort(0.1)
    plan = mpc.plan(exact.replace(impacts=impacts), kg.State.from_mujoco(exact, data), cost=cost)
    total = 0.0
    for ctrl in np.asarray(plan.controls):
        total += float(cost(exact, kg.State.from_mujoco(exact, data), ctrl))
        played(model, data, ctrl[None], plan.substeps)
    return total


def train_a_hopper(impacts, seed):
    """The return after 300,000 steps, in MuJoCo's own dynamics."""
    env = envs.create("hopper")
    run = apg.train(env.replace(sys=env.sys.replace(impacts=impacts)), 300_000, seed=seed)
    return float(np.mean(apg.evaluate(env, run.policy).returns))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    fits = fit_a_bounce, fit_mujocos_bounce, fit_a_slide
    for case in (*fits, plan_a_shot, plan_a_hop, train_a_hopper):
        print(case.__name__, case.__doc__)
        for impacts in OPTIONS:
            results, seconds = [], []
            for seed in SEEDS[:3] if case is train_a_hopper else SEEDS:
                began = time.perf_counter()
                with jax.enable_x64(case is not train_a_hopper):
                    results.append(case(impacts, seed))
                seconds.append(time.perf_counter() - began)
            print(
                f"  {impacts}: {np.median(results):.3g} in {np.median(seconds):.2g} s, of",
                np.round(results, 2),
                flush=True,
            )
