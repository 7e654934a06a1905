"""Derivatives through impacts: in MuJoCo's step, and with `kg.ContinuousImpacts`.

python -m benchmarks.dynamics.impacts

The trend is the slope of a parabola through MuJoCo's results over all starts, and the band is how
far those results stray from it.
"""

import sys

import jax
import mujoco
import numpy as np

import kinegrad as kg

BALL = """<mujoco><option gravity="0 0 {gravity}"/><default><geom solref="{solref}"/></default>
  <worldbody><geom type="plane" size="1 1 1"/>
  <body><joint type="slide" axis="0 0 1"/><geom size="0.1"/></body></worldbody></mujoco>"""
BILLIARDS = """<mujoco><option gravity="0 0 0"/>
  <default><geom size=".05" solref="-100000 -10" condim="1"/><joint type="slide"/></default>
  <worldbody><body><joint axis="1 0 0"/><joint axis="0 1 0"/><geom/></body>
  <body pos=".5 0 0"><joint axis="1 0 0"/><joint axis="0 1 0"/><geom/></body>
  </worldbody></mujoco>"""
POCKET, POCKET_RADIUS = np.array([0.9, 0.2]), 0.01  # [m]


def load(text, **values):
    return kg.load(mujoco.MjSpec.from_string(text.format(**values)))


def last_position(sys, steps, **start):
    return kg.rollout(sys, sys.state(**start), np.zeros((steps, 0))).qpos[-1]


def cases():
    """For each: the system, the result as a function of it and of a start, and the starts."""
    return {
        "The manual's ball": (
            load(BALL, gravity=-9.81, solref="0.02 0.2"),
            lambda x, sys: last_position(sys, 225, qpos=x[None])[0],
            np.linspace(0.55, 0.65, 401),
        ),
        "An elastic ball": (
            load(BALL, gravity=0, solref="-100000 0"),
            lambda x, sys: last_position(sys, 250, qpos=x[None], qvel=[-2.0])[0],
            np.linspace(0.35, 0.45, 401),
        ),
        "A billiard shot": (
            load(BILLIARDS),
            lambda x, sys: last_position(
                sys, 250, qpos=x * np.eye(4)[0] - 0.04 * np.eye(4)[1], qvel=[2.0, 0, 0, 0]
            )[2],
            np.linspace(-0.05, 0.05, 401),
        ),
    }


def compare(exact, result, starts, impacts):
    """MuJoCo's trend, slopes and band, then the slopes' and the motion's departures from those."""
    evaluate = jax.vmap(jax.value_and_grad(result), (0, None))
    (values, slopes), (ours, our_slopes) = (
        evaluate(starts, exact.replace(impacts=x)) for x in (None, impacts)
    )
    trend = np.polynomial.Polynomial.fit(starts, values, 2)
    scatter, offsets = np.asarray(values) - trend(starts), np.asarray(ours) - trend(starts)
    errors = np.abs(our_slopes - trend.deriv()(starts))
    is_met = np.all(errors <= np.maximum(0.1 * np.abs(trend.deriv()(starts)), 0.1))
    is_met &= scatter.min() <= offsets.min() and offsets.max() <= scatter.max()
    return (
        trend.deriv()(starts.mean()),
        np.asarray(slopes),
        scatter,
        float(errors.max()),
        offsets,
        bool(is_met),
    )


def sunk_shots(sys, seed, count=10):
    """Gradient descent on the cue ball's velocity, from random shots that hit the other ball."""

    def miss(velocity):
        end = last_position(sys, 250, qvel=velocity @ np.eye(2, 4))[2:] + np.array([0.5, 0])
        return (end - POCKET) @ (end - POCKET)

    speed, angle = np.random.default_rng(seed).uniform(
        [[1.5], [-0.17]], [[2.5], [0.17]], (2, count)
    )
    shots, gradient = (speed * [np.cos(angle), np.sin(angle)]).T, jax.vmap(jax.grad(miss))
    for _ in range(300):
        shots = shots - np.clip(np.array([1.0, 0.03]) * gradient(shots), -0.02, 0.02)
    return int(np.sum(jax.vmap(miss)(shots) < POCKET_RADIUS**2))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    missed = False
    for name, case in cases().items():
        for impacts in (kg.ContinuousImpacts(), kg.ContinuousImpacts(substeps=1)):
            trend, slopes, band, error, offsets, is_met = compare(*case, impacts)
            print(
                f"{name}, {impacts.substeps} substeps: trend {trend:.2f}; MuJoCo's slopes "
                f"{slopes.min():.1f} to {slopes.max():.1f}, ours within {error:.3f} of the trend; "
                f"band {1e3 * band.min():.1f} to {1e3 * band.max():.1f} mm, ours "
                f"{1e3 * offsets.min():.1f} to {1e3 * offsets.max():.1f}",
                flush=True,
            )
            missed |= impacts == kg.ContinuousImpacts() and not is_met
    for impacts in (None, kg.ContinuousImpacts()):
        sunk = sunk_shots(
            load(BILLIARDS).replace(impacts=impacts), int(sys.argv[1]) if sys.argv[1:] else 1000
        )
        print(f"With impacts={impacts}, gradient descent sinks {sunk} of 10 shots.")
    sys.exit(int(missed or sunk < 9))
