"""The metrics and the progress bar of a run, and its result."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rich import progress
from rich.console import Console

from kinegrad import archives
from kinegrad.archives import Location
from kinegrad.learning.policy.policies import Policy
from kinegrad.learning.shac.update import UpdateStats

Metrics = dict[str, float]
_MEANS = ("gradient_norm", "critic_error", "discount", "trace", "noise", "likelihood_ratio")


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """The result of `train`.

    policy: the last one or, from a run with no `steps`, the best that was evaluated.
    history: the metrics that `callback` got.
    levelled_off: whether the return had stopped rising. None with `steps`, which evaluates nothing.
    """

    policy: Policy
    history: list[Metrics]
    levelled_off: bool | None = None

    @property
    def steps(self) -> int:
        """Environment steps, summed over all environments."""
        return int(self.history[-1]["steps"])

    @property
    def dropped(self) -> int:
        """How many gradients, each of one environment over one window, were not finite."""
        return int(self.history[-1]["dropped"])

    def __repr__(self) -> str:
        return f"Run(steps={self.steps}, dropped={self.dropped}, policy={self.policy})"

    def plot(self, path: Location | None = None) -> Any:
        """A matplotlib `Figure` of the learning curve, which is saved to `path` if given."""
        from kinegrad.view.learning_curve import plot_learning  # matplotlib is slow to import

        destination = None if path is None else archives.as_path("path", path)
        return plot_learning(self.history, self.policy.task, destination)


def summarize(stats: UpdateStats, updates: int, steps: int, last: Metrics) -> Metrics:
    """The metrics of a report, from `stats` summed over the `updates` since the `last` one."""
    episodes = float(stats.episodes) or math.nan
    measures = {
        "return": stats.episode_return / episodes,
        "episode_length": stats.episode_length / episodes,
        "reward": stats.reward / steps,
        **{name: getattr(stats, name) / updates for name in _MEANS},
        "evaluation": math.nan,
    }
    counts = {"steps": steps, "episodes": stats.episodes, "dropped": stats.dropped}
    totals = {name: int(last.get(name, 0) + count) for name, count in counts.items()}
    return {**totals, **{name: float(x) for name, x in measures.items()}}


@contextlib.contextmanager
def progress_bar(enabled: bool) -> Iterator[Callable[[Metrics, int], None]]:
    """Yields a function that shows metrics, and takes the steps at which the run plans to end.

    The bar appears only on a terminal or in a notebook.
    """
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    hidden = not (enabled and (console.is_terminal or console.is_jupyter))
    with progress.Progress(*columns, console=console, disable=hidden, refresh_per_second=2) as bar:
        task = bar.add_task("compiling", total=None)

        def show(metrics: Metrics, steps: int) -> None:
            if not math.isnan(metrics["return"]):
                bar.update(task, description=f"return {metrics['return']:7.1f}")
            elif not metrics["episodes"]:
                bar.update(task, description="training")
            bar.update(task, completed=metrics["steps"], total=steps)

        yield show
