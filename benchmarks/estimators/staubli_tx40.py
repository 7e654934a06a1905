"""Identify a Stäubli TX40 from its authors' URDF and motor logs, beside their base parameters.

python -m benchmarks.estimators.staubli_tx40 LOGS

LOGS holds staubli_tx40/, from FIGAROH (thanhndv212/figaroh-plus).
"""

import csv
import re
import sys
from pathlib import Path

import numpy as np

import kinegrad as kg
from kinegrad import sysid

NAMES = {"fv": "dof_damping", "fs": "dof_frictionloss", "Ia": "dof_armature", "off": "torque_bias"}


def identify(folder, method=sysid.regress):
    """All that a user writes. The last motor also turns with joint 5, so it acts as a tendon."""
    arm = kg.load(folder / "tx40_mdh_modified.urdf", collisions="none", armature=0.01)
    spec = kg.to_spec(arm)
    motor = spec.add_tendon(name="motor_6")
    motor.wrap_joint("joint_5", 1)
    motor.wrap_joint("joint_6", 1)
    gear = np.diag([32.0, 32, 45, -48, 45, 32])
    gear[5, 4] = 32
    files = (folder / name for name in ("pos_read_data.csv", "curr_data.csv"))
    angles, torques = (sysid.read_log(file, rate=5000, qpos=range(6)) for file in files)
    zero = np.radians([0, -90, 90, 0, 0, 0])
    log = sysid.Log(angles.time, angles.qpos, torque=torques.qpos, gear=gear, zero=zero)
    params = ["inertia", sysid.bias("torque"), "dof_armature", "dof_damping", "dof_frictionloss"]
    params += ["tendon_armature", "tendon_damping", "tendon_frictionloss"]
    return method(kg.load(spec), log, params)


def our_name(published):
    """Such as `Izz[link_1]` for `Izz1 + 1.0*Ia1`, and `tendon_damping[motor_6]` for `fvm6`."""
    kind, number = re.match(r"([A-Za-z]+)(\d)", published).groups()
    if kind in NAMES:
        return f"{NAMES[kind]}[joint_{number}]"
    if kind[:-1] in NAMES:
        return f"{NAMES[kind[:-1]].replace('dof', 'tendon')}[motor_{number}]"
    return f"{kind}[link_{number}]"


def published(folder):
    """By our name: the authors' formula, and their value and error by weighted least squares."""
    with (folder / "TX40_bp_5.csv").open() as file:
        rows = [(formula, float(x), float(share)) for formula, _, _, x, share in csv.reader(file)]
    return {our_name(formula): (formula, x, abs(x) * share / 100) for formula, x, share in rows}


def deviations(fit, folder):
    """The relative errors of the friction of joints 1 to 4, and each mass over the URDF's."""
    theirs = published(folder)
    names = [f"{NAMES[kind]}[joint_{k}]" for kind in ("fv", "fs") for k in range(1, 5)]
    friction = np.array([fit.values[name] / theirs[name][1] - 1 for name in names])
    return friction, fit.values["body_mass"] / fit.initial["body_mass"]


if __name__ == "__main__":
    if len(sys.argv) != 2 or not (folder := Path(sys.argv[1], "staubli_tx40")).is_dir():
        sys.exit(__doc__)
    fits, missed = {x.__name__: identify(folder, x) for x in (sysid.regress, sysid.fit)}, False
    print("| Base parameter | Published | `regress` | `fit` |\n|---|---|---|---|")
    for name, (formula, *theirs) in published(folder).items():
        ours = (fit.base[name][:2] for fit in fits.values())
        cells = (f"{x:.4f} ± {std:.4f}" for x, std in (theirs, *ours))
        print(f"| {formula.split()[0]}{', regrouped' * (' ' in formula)} | {' | '.join(cells)} |")
    for name, fit in fits.items():
        friction, masses = deviations(fit, folder)
        print(f"\n{name}: {fit!r}", *fit.notes, sep="\n  ")
        print(f"  viscous and dry friction, off by {(100 * friction).round(1)} %")
        print(f"  masses over the URDF's: {masses.round(2)}")
        missed |= np.abs(np.log2(masses)).max() > 1 or fit.status == sysid.Status.POOR_FIT
    missed |= np.abs(deviations(fits["regress"], folder)[0]).max() > 0.1  # the authors' method
    sys.exit(int(missed))
