"""`train`: the training loop, which runs updates between reports and checkpoints."""

from __future__ import annotations

import dataclasses
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kinegrad import archives, checks
from kinegrad.archives import Location
from kinegrad.checks import check_seed
from kinegrad.dynamics.collision.capacity import overflow_message
from kinegrad.envs import Env
from kinegrad.errors import ArgumentError, ContactOverflowError, KinegradWarning
from kinegrad.learning import checkpoints, evaluation, plateau, reports, sizes
from kinegrad.learning.checkpoints import Checkpoint
from kinegrad.learning.devices import DeviceMesh
from kinegrad.learning.identity import identity
from kinegrad.learning.methods import SHAC, Method, Settings
from kinegrad.learning.policy.networks import MLP, as_network
from kinegrad.learning.policy.policies import Policy, clear_compiled
from kinegrad.learning.reports import Metrics, Run
from kinegrad.learning.shac.schedules import Phases
from kinegrad.learning.shac.update import ActorCritic, Trainer, UpdateStats
from kinegrad.learning.training_task import training_env
from kinegrad.numerics.precision import full_precision

_WARM_UP_STEPS = 1_000_000  # or half of a shorter run
_MIN_REPORTS = 50  # in a run
_MAX_REPORT_INTERVAL = 200  # updates
_DROPPED_SHARE_TO_WARN = 0.25  # of all gradients


def train(
    env: Env,
    steps: int | None = None,
    *,
    seed: int = 0,
    method: Method | None = None,
    network: Any = None,
    checkpoint_dir: Location | None = None,
    callback: Callable[[Metrics], Any] | None = None,
    progress: bool = True,
    devices: Sequence[Any] | None = None,
) -> Run:
    """Train a policy on the gradients of the physics. The same arguments give the same weights.

    steps: the steps of all environments together, rounded down to whole updates. By default, the
        task's. With neither, it trains until the return levels off, for at most 4 million steps,
        and gives the best policy that it evaluated. It warns if the return was still rising.
    method: `SHAC()`, the default, or `BPTT()`.
    network: a flax module, or anything with `init(key, obs)` and `apply(params, obs)`, from one
        normalised observation to one action before it is squashed.
    checkpoint_dir: a folder that gets a checkpoint at every report. If it has one, the run resumes.
    callback: gets a dictionary of metrics at each report, of which there are at least 50, or one
        for each update. If it returns True, training stops.
    progress: whether to show a bar on a terminal.
    devices: those that share the environments. By default, all of every process; a lone process
        takes as many as divide `num_envs`.
    """
    checks.check_type("env", env, Env, "envs.create(name) or envs.Env(...)")
    method = SHAC() if method is None else method
    checks.check_type("method", method, Method, "apg.SHAC() or apg.BPTT()")
    if callback is not None and not (callable(callback) and checks.accepts(callback, 1)):
        raise ArgumentError("callback must be a function of one argument, the metrics.")
    seed = check_seed("seed", seed)
    steps = _checked_steps(env.training.get("steps") if steps is None else steps)
    folder = None if checkpoint_dir is None else archives.as_path("checkpoint_dir", checkpoint_dir)
    saved = checkpoints.load(folder, env.sys.structure) if folder else None
    defaults = saved.defaults if saved else {}
    trainer = _make_trainer(env, method.settings(env, defaults), network)
    mesh = DeviceMesh(devices, trainer.settings["num_envs"])
    if steps is None:
        sizes.check_evaluation(env, plateau.EPISODES)
    header = {"run": identity(trainer, seed), "defaults": defaults} if folder else {}
    if saved:
        saved.check_same_run(header["run"])

    state, history, best = _resume_or_init(trainer, saved, seed)
    updates = int(state[0].updates)
    mesh.check_agreement(updates)
    state, update = mesh.put(state), mesh.compile(trainer.update)
    clear_compiled(trainer.network)
    score = evaluation.scorer(trainer.env, plateau.EPISODES, seed)

    def best_after_evaluating() -> Any:
        weights = _weights(trainer, mesh.get(state[0]))
        history[-1]["evaluation"] = mesh.of_primary(score(_policy(trainer, weights)))
        return weights if plateau.is_best(history) else best

    def is_due() -> bool:
        return steps is None and plateau.is_due(history, env.episode_length, updates >= phases.end)

    update_steps = _steps_per_update(trainer.settings)
    shortest = (steps or plateau.MIN_STEPS) // update_steps
    interval = min(max(shortest // _MIN_REPORTS, 1), _MAX_REPORT_INTERVAL)
    phases, stopped = _phases(trainer.settings, steps, history), False
    if history and is_due():  # a run that had `steps`, whose policy must not be lost
        best = best_after_evaluating()
    with reports.progress_bar(progress and mesh.is_primary) as show:
        while updates < phases.end and not stopped:
            began, count = time.perf_counter(), min(interval, phases.end - updates)
            state, stats = _run_updates(update, state, phases, count, env)
            updates += count
            last = history[-1] if history else {}
            history.append(metrics := reports.summarize(stats, count, count * update_steps, last))
            if is_due():
                best = best_after_evaluating()
            metrics["seconds"] = last.get("seconds", 0) + time.perf_counter() - began
            if folder:
                gathered = mesh.get(state)  # every process takes part, and one writes
                if mesh.is_primary:
                    checkpoints.save(folder, header | {"history": history}, gathered, best)
            phases = _phases(trainer.settings, steps, history)
            show(metrics, phases.end * update_steps)
            answer = callback(dict(metrics)) if callback else None
            stopped = answer is True or answer is np.True_  # not any truthy value, as of `write`

    if steps:
        best = _weights(trainer, mesh.get(state[0]))
    policy = dataclasses.replace(_policy(trainer, best), observation_size=env.observation_size)
    run = Run(policy, history, None if steps else plateau.levelled_off_at(history) is not None)
    _warn_if_many_dropped(run.dropped, updates * trainer.settings["num_envs"])
    if run.levelled_off is False and not stopped:
        _warn_of_the_cap(run)
    return run


def _checked_steps(steps: Any) -> int | None:
    steps = int(steps) if isinstance(steps, float) and steps.is_integer() else steps
    return None if steps is None else checks.positive_integer("steps", steps)


def _steps_per_update(settings: Settings) -> int:
    return int(settings["num_envs"] * settings["horizon"])


def _phases(settings: Settings, steps: int | None, history: list[Metrics]) -> Phases:
    update_steps = _steps_per_update(settings)
    if steps is None:
        cooling, end = (int(x // update_steps) for x in plateau.cooling_and_end(history))
    else:
        end = steps // update_steps
        cooling = int((1 - settings["cooldown"]) * end)
    return Phases(min(_WARM_UP_STEPS // update_steps, end // 2), cooling, max(end, 1))


def _make_trainer(env: Env, settings: Settings, network: Any) -> Trainer:
    available = env.observation_size // env.history
    if (inputs := settings["inputs"] or available) > available:
        raise ArgumentError(f"inputs is {inputs}, but an observation has {available}.")
    width = env.history * inputs
    custom = None if network is None else as_network(network, width, env.action_size)
    sizes.check_training(env, settings, width, custom)
    network = MLP(settings["hidden"], env.action_size) if custom is None else custom
    return Trainer(training_env(env, settings, inputs), settings, network)


def _resume_or_init(
    trainer: Trainer, saved: Checkpoint | None, seed: int
) -> tuple[Any, list[Metrics], Any]:
    """The training state, the history, and the best `_weights` if any were evaluated."""
    key = jax.random.key(seed)
    if saved is None:
        return jax.jit(full_precision(trainer.init))(key), [], None
    state, best = saved.tree("state", jax.eval_shape(trainer.init, key)), None
    if plateau.evaluations(saved.history):
        best = saved.tree("best", _weights(trainer, state[0]))
    return state, saved.history, best


def _run_updates(
    update: Callable[..., Any], state: Any, phases: Phases, count: int, env: Env
) -> tuple[Any, UpdateStats]:
    """The state after `count` updates, and the sums of their statistics."""
    sums = np.zeros(len(UpdateStats._fields))
    for _ in range(count):
        *state, stats = update(*state, phases)
        sums += np.asarray(stats.addressable_data(0))
        if UpdateStats(*sums).overflowed:
            raise ContactOverflowError(overflow_message(env.sys.structure))
    return tuple(state), UpdateStats(*sums)


def _weights(trainer: Trainer, agent: ActorCritic) -> dict[str, Any]:
    """What a policy takes from the training state. Checkpoints store it under these keys."""
    normalizer = trainer.for_actor(agent.normalizer)
    return {"network": agent.actor.params["network"], "normalizer": normalizer}


def _policy(trainer: Trainer, weights: dict[str, Any]) -> Policy:
    """The policy for the training environment, which observes only the networks' `inputs`."""
    env = trainer.env
    arrays = weights["network"], weights["normalizer"], np.array(env.action_bounds, "f4")
    params, normalizer, bounds = jax.tree.map(jnp.asarray, arrays)
    static = trainer.network, env.observation_size, env.name, env.history
    return Policy(params, normalizer, bounds, *static)


def _warn_of_the_cap(run: Run) -> None:
    scores = {score for _, score in plateau.evaluations(run.history)}
    trend = "had shown no change" if len(scores) == 1 else "was still improving"
    message = (
        f"Training stopped at its cap of {plateau.MAX_STEPS:,} steps, and the return {trend}. "
        "Give more steps to train for longer. With a checkpoint_dir, that extends this run."
    )
    warnings.warn(message, KinegradWarning, stacklevel=3)  # at the caller of `train`


def _warn_if_many_dropped(dropped: int, gradients: int) -> None:
    if dropped > _DROPPED_SHARE_TO_WARN * gradients:
        message = (
            f"{dropped} of {gradients} gradients were not finite, and were dropped. Look for "
            "a square root or a norm of zero in the task, or for a simulation that diverges."
        )
        warnings.warn(message, KinegradWarning, stacklevel=3)  # at the caller of `train`
