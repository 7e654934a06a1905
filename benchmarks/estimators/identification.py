"""Recovery, coverage and designed excitation in simulation with noise, and long logs."""

import argparse
import collections
import itertools
import sys
import tempfile
import time
import tracemalloc

import mujoco
import mujoco.rollout
import numpy as np

import kinegrad as kg
from benchmarks.estimators import simulated_arm as arm
from benchmarks.estimators.mistaken_logs import TWO_LINKS
from kinegrad import sysid
from kinegrad.estimators.unknowns import ARM_PARAMS

SECONDS, SEEDS, TRIALS = 4.0, range(5), 100
PARAMS = arm.PAYLOAD_AND_FRICTION


def experiment(seed, **options):
    guess = kg.load(arm.arm_spec(true=False))
    motion = sysid.excite(guess, PARAMS, seconds=SECONDS, seed=seed, **options)
    return guess, arm.follow(arm.arm_spec(true=True).compile(), motion)


def coverage():
    guess, log = experiment(0)
    fits = (sysid.fit(guess, arm.noisy(log, seed), PARAMS) for seed in range(TRIALS))
    values, std, truth = np.moveaxis([arm.payload_and_friction(fit) for fit in fits], 1, 0)
    worst, covered = (
        np.abs(values / truth - 1).max(),
        np.mean(np.abs(values - truth) < 1.96 * std, 0),
    )
    yield f"payload and friction: the largest error of {TRIALS} fits is {worst:.2%}", worst < 0.02
    text = f"{covered.mean():.1%} of all, and {covered.min():.0%} to {covered.max():.0%} of each"
    yield f"95% intervals cover {text}", 0.9 <= covered.min() <= covered.max() <= 0.99


def excitation():
    """The error is the RMS over all 24 values, each against its size."""
    true = kg.load(arm.arm_spec(true=True))
    mass, centre, moments = true.body_mass[-1], true.body_ipos[-1], true.body_inertia[-1]
    truth = np.r_[mass, centre, moments, 0, 0, 0, arm.FRICTION, arm.DAMPING]
    sizes = np.r_[mass, [np.linalg.norm(centre)] * 3, [moments.sum() / 2] * 6, truth[10:]]
    errors = []
    for options in ({"iterations": 0}, {}):
        runs = ((*experiment(seed, **options), seed) for seed in SEEDS)
        fits = (
            sysid.fit(guess, arm.noisy(log, (seed, k)), PARAMS)
            for guess, log, seed in runs
            for k in range(2)
        )
        errors.append(
            np.sqrt(np.mean([((list(fit.values.values()) - truth) / sizes) ** 2 for fit in fits]))
        )
    yield (
        "error: {:.3%} from random motions, {:.3%} from designed ones".format(*errors),
        errors[1] < errors[0] / 2,
    )


def boxes():
    errors, covered, statuses = [], [], collections.Counter()
    cases = itertools.product(("pyramidal", "elliptic"), np.linspace(0.3, 1.0, 30))
    for seed, (cone, friction) in enumerate(cases, 2000):
        fit = arm.fit_box(arm.throws(friction, cone=cone, seed=seed), seed, cone)
        value, std = fit.values["geom_friction"][0], fit.std["geom_friction"][0]
        errors.append(abs(value / friction - 1))
        covered.append(abs(value - friction) < 1.96 * std)
        statuses[fit.status.name] += 1
    text = f"a median of {np.median(errors):.2%} and at most {max(errors):.2%}"
    yield f"60 sliding boxes' friction is off by {text}", max(errors) < 0.05
    yield f"their 95% intervals cover {np.mean(covered):.1%}", 0.88 <= np.mean(covered) <= 0.99
    yield f"their statuses are {dict(statuses)}", not statuses["POOR_FIT"]


def long_logs():
    """The memory is the most that Python and NumPy hold. Tracing it is part of the time."""
    model = mujoco.MjModel.from_xml_string(TWO_LINKS.replace('".005"', '".001"'))
    guess, costs = kg.load(model).replace(dof_damping=[0.1, 0.1], body_mass=[0, 1.2, 0.4]), []
    for rows in (2000, 100_000, 1_000_000):  # the first compiles
        ctrl = [1.5, 0.3] * np.sin((times := np.arange(rows) / 1000)[:, None] * [3, 5.1])
        states = mujoco.rollout.rollout(model, mujoco.MjData(model), np.zeros(5), ctrl[None])[0]
        qpos = np.random.default_rng(0).normal(np.r_[[[0, 0]], states[0, :-1, 1:3]], 2e-4)
        tracemalloc.start()
        began = time.perf_counter()
        fit = sysid.fit(guess, sysid.Log(times, qpos, ctrl=ctrl), ARM_PARAMS)
        costs.append((time.perf_counter() - began, tracemalloc.get_traced_memory()[1] / 1e6))
        tracemalloc.stop()
    text = (
        "a fit takes {:.1f} s and {:.0f} MB for 100,000 rows, {:.1f} s and {:.0f} MB for a million"
    )
    is_right = np.allclose(fit.values["dof_damping"], model.dof_damping, 1e-3)
    yield text.format(*np.ravel(costs[1:])), is_right and np.all(np.divide(*costs[:0:-1]) < 11)


def reading():
    costs = []
    for rows in (100_000, 1_000_000):
        table = np.c_[np.arange(rows) / 1000, np.random.default_rng(0).normal(size=(rows, 6))]
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            np.savetxt(
                file.name, table, "%.6f", ",", header="time,qpos0,qpos1,qvel0,qvel1,ctrl0,ctrl1"
            )
            began, _ = time.perf_counter(), sysid.read_log(file.name)
            seconds = time.perf_counter() - began
            tracemalloc.start()
            sysid.read_log(file.name)
            costs.append((seconds, tracemalloc.get_traced_memory()[1] / 1e6))
            tracemalloc.stop()
    text = "{:.2f} s and {:.0f} MB for 100,000 rows of 7, {:.2f} s and {:.0f} MB for a million"
    yield text.format(*np.ravel(costs)), np.all(np.divide(*costs[::-1]) < 13)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (coverage, excitation, boxes, long_logs, reading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases, nargs="+", default=cases)
    missed = False
    for name in parser.parse_args().only:
        for line, met in cases[name]():
            print(line + ", **missed**" * (not met), flush=True)
            missed |= not met
    sys.exit(missed)
