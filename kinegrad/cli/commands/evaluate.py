"""`kinegrad eval`: score a saved policy on whole episodes."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from rich.console import Console

from kinegrad import checks, envs
from kinegrad.cli import outputs, task_arguments
from kinegrad.errors import ArgumentError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "eval",
        help="score a policy on whole episodes",
        description="Run a policy for whole episodes, without noise, and print its returns.",
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "policy", type=Path, metavar="POLICY", help="a file from kinegrad train, or policy.save"
    )
    parser.add_argument("--task", help=f"{task_arguments.task_help()}; default: the policy's own")
    parser.add_argument("--episodes", type=int, default=10, metavar="N", help="default: 10")
    parser.add_argument("--replay", type=Path, metavar="HTML", help="save the first episode in 3D")
    task_arguments.add_arguments(parser)


def run(args: argparse.Namespace, console: Console) -> dict[str, Any]:
    from kinegrad import apg  # flax is slow to import

    checks.positive_integer("--episodes", args.episodes)
    requests = [outputs.Output("--replay", outputs.PAGE, args.replay)]
    inputs = [args.policy, *task_arguments.input_files(args.task, args.walk)]
    replay = outputs.choose(requests, inputs, console).get("--replay")
    policy = apg.load_policy(args.policy)
    # A stored file must never choose code to run, so its task is used only if it is built in.
    if args.task is None and policy.task not in envs.names():
        raise ArgumentError(
            f"'{args.policy}' is not for a built-in task. Give --task FILE.py:NAME, or "
            "--task MODEL --walk."
        )
    task = str(args.task or policy.task)
    args.history = policy.history if args.history is None else args.history
    env = task_arguments.load_env(task, args)
    console.print(f"{task}: compiling, then running {args.episodes} episodes")
    returns, lengths, states = apg.evaluate(env, policy, args.episodes, seed=args.seed)
    console.print(
        f"  return   {returns.mean():.1f} ± {returns.std():.1f}, "
        f"from {returns.min():.1f} to {returns.max():.1f}\n"
        f"  length   {lengths.mean():.0f} of {env.episode_length} steps"
    )
    if replay:
        outputs.save_replay(replay, env.sys, states, console)
    return {"task": task, "returns": returns, "lengths": lengths, "replay": replay}
