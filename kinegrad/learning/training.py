"""`train`: the training loop, which runs updates between reports and checkpoints."""

from __future__ import annotations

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
from kinegrad.envs import Env, validation
from kinegrad.errors import ArgumentError, ContactOverflowError, KinegradWarning
from kinegrad.learning import reports, sizes
from kinegrad.learning.checkpoints import CheckpointStore
from kinegrad.learning.devices import DeviceMesh
from kinegrad.learning.identity import identity
from kinegrad.learning.methods import SHAC, Method, Settings
from kinegrad.learning.policy.networks import MLP, as_network
from kinegrad.learning.policy.policies import Policy, clear_compiled
from kinegrad.learning.reports import Metrics, Run
from kinegrad.learning.shac.update import ActorCritic, Trainer, UpdateStats
from kinegrad.numerics.precision import full_precision

_DEFAULT_STEPS = 1_000_000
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
        task's, or else a million.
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
    trainer = _make_trainer(env, method.settings(env.training), network, steps)
    mesh = DeviceMesh(devices, trainer.settings["num_envs"])
    store = None
    if checkpoint_dir is not None:
        folder = archives.as_path("checkpoint_dir", checkpoint_dir)
        store = CheckpointStore(folder, identity(trainer, seed), env.sys.structure)

    state, history = _resume_or_init(trainer, store, seed)
    updates, total_updates = int(state[0].updates), trainer.total_updates
    mesh.check_agreement(updates)
    state, update = mesh.put(state), mesh.compile(trainer.update)

    update_steps = _steps_per_update(trainer.settings)
    interval = min(max(total_updates // _MIN_REPORTS, 1), _MAX_REPORT_INTERVAL)
    with reports.progress_bar(progress and mesh.is_primary, total_updates * update_steps) as show:
        while updates < total_updates:
            began, count = time.perf_counter(), min(interval, total_updates - updates)
            state, stats = _run_updates(update, state, count, env)
            seconds, last = time.perf_counter() - began, history[-1] if history else {}
            updates += count
            history.append(reports.summarize(stats, count, count * update_steps, seconds, last))
            if store:
                gathered = mesh.get(state)  # every process takes part, and one writes
                if mesh.is_primary:
                    store.save(gathered, history)
            show(history[-1])
            answer = callback(dict(history[-1])) if callback else None
            if answer is True or answer is np.True_:  # not any truthy value, as from `file.write`
                break

    run = Run(_extract_policy(env, trainer, mesh.get(state[0])), history)
    _warn_if_many_dropped(run.dropped, updates * trainer.settings["num_envs"])
    return run


def _steps_per_update(settings: Settings) -> int:
    return int(settings["num_envs"] * settings["horizon"])


def _make_trainer(env: Env, settings: Settings, network: Any, steps: Any) -> Trainer:
    steps = env.training.get("steps", _DEFAULT_STEPS) if steps is None else steps
    steps = int(steps) if isinstance(steps, float) and steps.is_integer() else steps
    updates = max(checks.positive_integer("steps", steps) // _steps_per_update(settings), 1)
    available = env.observation_size // env.history
    if (inputs := settings["inputs"] or available) > available:
        raise ArgumentError(f"inputs is {inputs}, but an observation has {available}.")
    width = env.history * inputs
    custom = None if network is None else as_network(network, width, env.action_size)
    sizes.check_training(env, settings, width, custom)
    network = MLP(settings["hidden"], env.action_size) if custom is None else custom
    return Trainer(_training_env(env, settings, inputs), settings, network, updates)


def _training_env(env: Env, settings: Settings, inputs: int) -> Env:
    """`env` with the method's softening, and with only the first `inputs` of what it observes."""

    def observe(*args: Any) -> list[Any]:
        """Cut before the parts are joined, so that those left out are never computed."""
        parts = validation.observation_parts(env.config.observe(*args))
        starts = np.cumsum([0, *map(len, parts)])
        return [x[: inputs - at] for x, at in zip(parts, starts, strict=False) if at < inputs]

    sys = env.sys
    if settings["softening"] and sys.softening is None and len(sys.structure.contact_pairs):
        sys = sys.replace(softening=settings["softening"])
    noise = None if env.observation_noise is None else env.observation_noise[:inputs]
    return env.replace(sys=sys, observe=observe, observation_noise=noise)


def _resume_or_init(
    trainer: Trainer, store: CheckpointStore | None, seed: int
) -> tuple[Any, list[Metrics]]:
    """The training state and the history: the checkpoint's if there is one, or else new."""
    key = jax.random.key(seed)
    saved = store.load(jax.eval_shape(trainer.init, key)) if store else None
    return saved or (jax.jit(full_precision(trainer.init))(key), [])


def _run_updates(
    update: Callable[..., Any], state: Any, count: int, env: Env
) -> tuple[Any, UpdateStats]:
    """The state after `count` updates, and the sums of their statistics."""
    sums = np.zeros(len(UpdateStats._fields))
    for _ in range(count):
        *state, stats = update(*state)
        sums += np.asarray(stats.addressable_data(0))
        if UpdateStats(*sums).overflowed:
            raise ContactOverflowError(overflow_message(env.sys.structure))
    return tuple(state), UpdateStats(*sums)


def _extract_policy(env: Env, trainer: Trainer, agent: ActorCritic) -> Policy:
    moments = trainer.for_actor(agent.normalizer)
    arrays = agent.actor.params["network"], moments, np.array(env.action_bounds, "f4")
    params, normalizer, bounds = jax.tree.map(jnp.asarray, arrays)
    clear_compiled(trainer.network)
    static = trainer.network, env.observation_size, env.name, env.history
    return Policy(params, normalizer, bounds, *static)


def _warn_if_many_dropped(dropped: int, gradients: int) -> None:
    if dropped > _DROPPED_SHARE_TO_WARN * gradients:
        message = (
            f"{dropped} of {gradients} gradients were not finite, and were dropped. Look for "
            "a square root or a norm of zero in the task, or for a simulation that diverges."
        )
        warnings.warn(message, KinegradWarning, stacklevel=3)  # at the caller of `train`
