"""`kinegrad train`: train a policy on analytic gradients, save it, and score it."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path
from typing import Any

import jax
from rich.console import Console

from kinegrad.cli import outputs, task_arguments

# Without a terminal there is no progress bar, so a line is printed after this many reports.
_REPORTS_PER_LINE = 5
_SCORED_EPISODES = 10


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train a policy on analytic gradients",
        description="Train a policy on analytic gradients, save it and its learning curve, and "
        "score it.",
    )
    parser.set_defaults(run=run)
    parser.add_argument("task", metavar="TASK", help=task_arguments.task_help())
    parser.add_argument(
        "--steps",
        type=_step_count,
        metavar="N",
        help="of all environments together, such as 2e6; default: until the return levels off",
    )
    parser.add_argument(
        "--method",
        choices=("shac", "bptt"),
        default="shac",
        help="bptt has no critic, and suits short, smooth tasks; default: shac",
    )
    parser.add_argument(
        "--output", type=Path, metavar="POLICY", help="default: TASK.policy, or walk.policy"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="IMAGE", help="the learning curve; default: TASK.png"
    )
    parser.add_argument(
        "--checkpoint-dir", type=Path, metavar="FOLDER", help="save and resume here"
    )
    parser.add_argument(
        "--float64", action="store_true", help="default: float32, which is about twice as fast"
    )
    task_arguments.add_arguments(parser)


def _step_count(text: str) -> int:
    """Unlike `int`, this accepts scientific notation, such as 2e6."""
    with contextlib.suppress(ValueError):
        if (value := float(text)) >= 1 and value.is_integer():
            return int(value)
    raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not '{text}'")


def _choose_outputs(args: argparse.Namespace, console: Console) -> tuple[Path, Path]:
    from kinegrad.learning import checkpoints

    stem = "walk" if args.walk else args.task.rpartition(":")[2]
    inputs = task_arguments.input_files(args.task, args.walk)
    requests = [
        outputs.Output("--output", outputs.POLICY, args.output, f"{stem}.policy"),
        outputs.Output("--plot", outputs.PLOT, args.plot, f"{stem}.png"),
    ]
    if args.checkpoint_dir:  # no output may take the name of the checkpoint, or of its new folders
        checkpoint = args.checkpoint_dir.expanduser() / checkpoints.FILE
        inputs += [checkpoint, *(folder for folder in checkpoint.parents if not folder.exists())]
    paths = outputs.choose(requests, inputs, console)
    return paths["--output"], paths["--plot"]


def run(args: argparse.Namespace, console: Console) -> dict[str, Any]:
    from kinegrad import apg  # flax is slow to import
    from kinegrad.learning import sizes

    output, plot = _choose_outputs(args, console)
    reports: list[Any] = []

    def show_progress(metrics: dict[str, float]) -> None:
        reports.append(metrics)
        if not console.is_terminal and len(reports) % _REPORTS_PER_LINE == 0:
            console.print(
                f"  {metrics['steps']:>11,} steps   reward {metrics['reward']:.3f} a step"
            )

    with jax.enable_x64(args.float64):
        env, method = (
            task_arguments.load_env(args.task, args),
            apg.BPTT() if args.method == "bptt" else apg.SHAC(),
        )
        sizes.check_evaluation(env, _SCORED_EPISODES)
        console.print(f"{args.task}: compiling, then training")
        options = {
            "seed": args.seed,
            "checkpoint_dir": args.checkpoint_dir,
            "callback": show_progress,
        }
        training = apg.train(env, args.steps, method=method, **options)
        outputs.save(output, training.policy.save, console)
        outputs.save(plot, training.plot, console)
        returns = apg.evaluate(env, training.policy, _SCORED_EPISODES, seed=args.seed).returns
    seconds = training.history[-1]["seconds"]
    console.print(
        f"  training   {training.steps:,} steps in {seconds:.0f} s, compiling included; "
        f"{training.dropped} gradients dropped\n"
        f"  return     {returns.mean():.1f} ± {returns.std():.1f} over {len(returns)} episodes\n"
        f"Saved {output} and {plot}"
    )
    return {
        "steps": training.steps,
        "seconds": seconds,
        "dropped": training.dropped,
        "levelled_off": training.levelled_off,
        "returns": returns,
        "output": output,
        "plot": plot,
    }
