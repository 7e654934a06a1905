"""The line search when gaps must close, on a plant that responds four times as much as modelled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from kinegrad.control.solvers.ilqr import line_search
from kinegrad.control.solvers.ilqr.line_search import GapClosing, Trial
from kinegrad.control.solvers.ilqr.lq_model import AffinePolicy
from kinegrad.control.solvers.problem import Score, SolverMemory, Trajectory

KNOTS = 6


class Integrator:
    """x' = x + 4 u from x = 1, at the cost of the sum of the squares of x."""

    equalities = np.zeros(0, bool)

    def rollout_policy(self, policy, step):
        def advance(x, gain):
            u = step.feedback * gain @ x
            return x + 4 * u, (x, u)

        final, (states, controls) = jax.lax.scan(advance, jnp.ones(1), policy.gains)
        return Trajectory(states, controls, final)

    def score(self, trajectory):
        return Score(jnp.sum(trajectory.states**2)[None], jnp.zeros((KNOTS + 1, 0)))


@pytest.mark.parametrize(
    ("closing", "limit", "ratio"),
    [
        (GapClosing.GUESS, 10.0, 1),  # no feedback
        (GapClosing.DISTURBED, 10.0, 0.2),  # a fifth of it
        (GapClosing.ROUTINE, 10.0, 0.2),
        (GapClosing.ROUTINE, np.inf, -3),  # all of it
    ],
)
def test_feedback_that_is_unstable_is_applied_in_part(closing, limit, ratio):
    problem, zeros = Integrator(), jnp.zeros((KNOTS, 1))
    rest = Trajectory(zeros, zeros, zeros[0])
    trial = line_search.search(
        problem,
        AffinePolicy(zeros, zeros, zeros, -jnp.ones((KNOTS, 1, 1)), zeros),
        SolverMemory.blank(KNOTS, 0).duals,
        Trial(rest, problem.score(rest), jnp.zeros(()), jnp.zeros(())),
        close_gaps=jnp.array(True),
        bonus=jnp.zeros(()),
        backtrack=jnp.array(True),
        closing=closing.value,
        routine_limit=limit,
    )
    assert_allclose(trial.trajectory.states[:, 0], ratio ** np.arange(KNOTS), rtol=1e-9)
