"""A run with no `steps`: when to evaluate its policy, and when its return has levelled off.

All decisions follow from the metrics so far, so a resumed run makes the same ones.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

MAX_STEPS = 4_000_000
MIN_STEPS = 1_500_000  # before cooling, since many tasks show no gain at first
EPISODES = 16  # of an evaluation
_EVALUATION_PERIOD = 100_000  # steps, or more if the episodes are long
_TRAINING_PER_EVALUATION = 6  # the least ratio of their steps
_RECENT = 1 / 3  # of the steps so far
_LEAST_GAIN = 0.02  # in those, as a share of the whole gain
_COOLING = 1 / 3  # of the whole run

History = Sequence[Mapping[str, float]]


def evaluations(history: History) -> list[tuple[float, float]]:
    """The steps and the mean return of each evaluation."""
    rows = [(row["steps"], row.get("evaluation", math.nan)) for row in history]
    return [row for row in rows if not math.isnan(row[1])]


def is_due(history: History, episode_length: int, is_final: bool) -> bool:
    """Whether the policy of the last report has yet to be evaluated."""
    period = max(_EVALUATION_PERIOD, _TRAINING_PER_EVALUATION * EPISODES * episode_length)
    done = evaluations(history)
    return not done or history[-1]["steps"] - done[-1][0] >= (1 if is_final else period)


def is_best(history: History) -> bool:
    """Whether the last evaluation is as good as any."""
    scores = [score for _, score in evaluations(history)]
    return scores[-1] >= max(scores)


def levelled_off_at(history: History) -> float | None:
    """The steps at which the best return had first stopped rising, or None."""
    done = evaluations(history)
    for count, (steps, _) in enumerate(done, 1):
        earlier = [score for at, score in done if at <= (1 - _RECENT) * steps]
        if steps >= MIN_STEPS and earlier:
            scores = [score for _, score in done[:count]]
            if max(scores) - max(earlier) < _LEAST_GAIN * (max(scores) - min(scores)):
                return steps
    return None


def cooling_and_end(history: History) -> tuple[float, float]:
    """The steps at which the learning rate starts to fall, and at which the run ends."""
    cooling = min(levelled_off_at(history) or math.inf, (1 - _COOLING) * MAX_STEPS)
    return cooling, cooling / (1 - _COOLING)
