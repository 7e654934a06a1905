"""Fit logs with each of the usual mistakes in them, and see whether the fit names it.

python -m benchmarks.estimators.mistaken_logs [SEED]

The logs come from C MuJoCo, and the fit starts from a wrong damping.
"""

import sys
import warnings

import mujoco
import numpy as np

import kinegrad as kg
from kinegrad import sysid

TWO_LINKS = """<mujoco><option timestep=".005"/>
  <default><geom type="capsule" size=".03" contype="0"/><joint axis="0 1 0"/></default>
  <worldbody><body><joint name="a" damping=".3"/><geom fromto="0 0 0 0 0 -.4" mass="1"/>
    <body pos="0 0 -.4"><joint name="b" damping=".05"/><geom fromto="0 0 0 0 0 -.3" mass=".5"/>
  </body></body></worldbody><actuator><motor joint="a"/><motor joint="b"/></actuator></mujoco>"""

# Each mistake, as a change of the time, the positions and the controls, and the words that name it.
# Joint 1 is a hinge that gravity acts on, in every model.
MISTAKES = {
    "sign": (lambda t, q, u: (t, q * _at_joint_1(q, -1, 1), u), "sign of"),
    "zero": (lambda t, q, u: (t, q + _at_joint_1(q, np.pi / 2, 0), u), "zero of"),
    "no input": (lambda t, q, u: (t, q, None), "input is missing"),
    "milliseconds": (lambda t, q, u: (1000 * t, q, u), "time"),
    "noise": (lambda t, q, u: (t, np.random.default_rng(0).normal(0, 0.1, q.shape), u), "noise"),
    "degrees": (lambda t, q, u: (t, q * _at_joint_1(q, 180 / np.pi, 1), u), "degrees"),
    "swap": (lambda t, q, u: (t, np.c_[q[:, 1::-1], q[:, 2:]], u), "swapped"),
    "gear": (lambda t, q, u: (t, q, u / 6), "gear ratio"),
    "delay": (
        lambda t, q, u: (t, q, u[np.searchsorted(t, t + 0.06).clip(max=len(t) - 1)]),
        "delay",
    ),
}


def _at_joint_1(qpos, there, elsewhere):
    return np.where(np.arange(qpos.shape[1]) == 1, there, elsewhere)


def models():
    files = (str(kg.builtin_models()[name]) for name in ("cartpole", "arm"))
    specs = [mujoco.MjSpec.from_string(TWO_LINKS), *map(mujoco.MjSpec.from_file, files)]
    return dict(zip(("two links", "cart-pole", "arm"), (x.compile() for x in specs), strict=True))


def record(model, seed, seconds=5.0):
    """The time, positions and controls, as a PD controller tracks sine waves about a pose."""
    rng, data, rows = np.random.default_rng(seed), mujoco.MjData(model), []
    time = np.arange(0, seconds, model.opt.timestep)
    data.qpos = rest = model.key_qpos[0] if model.nkey else model.qpos0
    joints = model.actuator_trnid[:, 0]
    rates, phases = rng.uniform([[2], [0]], [[6], [2 * np.pi]], (2, model.nu))
    for target in rest[joints] + 0.4 * np.sin(time[:, None] * rates + phases):
        mujoco.mj_forward(model, data)
        wanted, torque = np.zeros((2, model.nv))
        wanted[joints] = 60 * (target - data.qpos[joints]) - 12 * data.qvel[joints]
        mujoco.mj_mulM(model, data, torque, wanted)
        data.ctrl = (torque + data.qfrc_bias)[joints] / model.actuator_gear[:, 0]
        limited = np.clip(data.ctrl, *model.actuator_ctrlrange.T)
        data.ctrl = np.where(model.actuator_ctrllimited, limited, data.ctrl)
        rows.append((rng.normal(data.qpos, 2e-4), data.ctrl.copy()))
        mujoco.mj_step(model, data)
    return time, *map(np.array, zip(*rows, strict=True))


def outcome(model, time, qpos, ctrl):
    """The status, or "refused", and what is said."""
    guess = kg.load(model)
    guess = guess.replace(dof_damping=0.5 * guess.dof_damping + 0.02)
    try:
        with warnings.catch_warnings(action="ignore"):
            fit = sysid.fit(guess, sysid.Log(time, qpos, ctrl=ctrl), ["dof_damping"])
    except kg.ArgumentError as error:
        return "refused", str(error)
    causes = [note for note in fit.notes if note.startswith(("Likely", "The logs show"))]
    return fit.status.name, " ".join(causes)


if __name__ == "__main__":
    seed, missed = int(sys.argv[1]) if len(sys.argv) > 1 else 1001, 0
    for name, model in models().items():
        log = record(model, seed)
        status, _ = outcome(model, *log)
        print(f"{name}, no mistake: {status}", flush=True)
        missed += status != "CONVERGED"
        for mistake, (make, words) in MISTAKES.items():
            status, said = outcome(model, *make(*log))
            named = status in ("POOR_FIT", "refused") and words in said
            print(f"{name}, {mistake}: {'' if named else 'MISSED, '}{status}. {said}", flush=True)
            missed += not named
    sys.exit(int(missed > 0))
