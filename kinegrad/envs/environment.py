"""`Env`: a system, and plain functions that make a task of it."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.dynamics import holding, overflow
from kinegrad.dynamics.collision import capacity
from kinegrad.dynamics.model.state import Flag, State, checked
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.system import System
from kinegrad.envs import delays, randomization, validation
from kinegrad.envs.pushes import Pushes, push_schedule
from kinegrad.envs.randomization import Randomize
from kinegrad.envs.records import EnvState, Transition, with_outcome
from kinegrad.errors import ArgumentError
from kinegrad.numerics.arrays import clamp, pick
from kinegrad.numerics.jax_shims import fresh_traces
from kinegrad.numerics.precision import full_precision
from kinegrad.numerics.trees import bytes_of
from kinegrad.pickling import Picklable

Options = dict[str, Any]  # the arguments of an `Env`, by name
TransitionFunction = Callable[[System, Transition], Any]
_NO_SEED = np.zeros(2, np.uint32)


class _Stream(enum.IntEnum):
    """The independent streams of random numbers that an episode's seed gives."""

    RESET = 0
    PARAMETERS = 1
    NOISE = 2
    NEXT_EPISODE = 3
    DELAY = 4
    OBSERVATION_NOISE = 5
    PUSHES = 6

    def key(self, seed: Array) -> Array:
        return jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), self.value)


def _at_rest(sys: System, key: Array) -> State:
    return sys.state()


def _whole_state(sys: System, transition: Transition) -> Any:
    state = transition.state
    return state.qpos, state.qvel, state.act[: sys.structure.sensor_lines_start]


@dataclass(frozen=True, eq=False)
class EnvConfig:
    """The arguments of an `Env`, which are described there."""

    sys: System
    _: KW_ONLY
    reward: TransitionFunction
    reset: Callable[[System, Array], Any] = _at_rest
    observe: TransitionFunction = _whole_state
    terminate: TransitionFunction | None = None
    update: TransitionFunction | None = None
    shaped_reward: TransitionFunction | None = None
    substeps: int = 1
    episode_length: int = 1000
    action_to_ctrl: Callable[..., Any] | None = None
    action_size: int | None = None
    action_bounds: tuple[ArrayLike, ArrayLike] = (-1.0, 1.0)
    randomize: Randomize = None
    action_delay: float | tuple[float, float] | None = None
    observation_noise: Any = None
    history: int = 1
    pushes: float | Pushes | None = None
    critic_observe: TransitionFunction | None = None
    auto_reset: bool = True
    training: Mapping[str, Any] = field(default_factory=dict)
    name: str | None = None


class Env(Picklable):
    """A differentiable task. `reset` and `step` are pure, and work under every transformation.

    reset(sys, key): gives `(state, task)`, where `task` is any pytree. By default, `sys.state()`.
    observe(sys, transition): a vector, or a tuple of arrays to join. By default, the whole state.
    reward(sys, transition): a scalar. terminate(sys, transition): a boolean; by default never.
    update(sys, transition): the next `task`. `observe` sees the new one, and the others the old.
    shaped_reward(sys, transition): what `apg.train` maximises in place of `reward`.
    substeps: physics steps for each action. episode_length: actions until truncation.
    action_to_ctrl: a function of (action), (sys, action) or (sys, state, action). By default,
        `action_bounds` scale to the control range. Actions are clipped to their bounds first.
    action_size, action_bounds: by default `sys.nu`, and (-1, 1).
    randomize: draws parameters for each episode. A dictionary from fields of the system to a range
        of factors, drawn for each row of the field, or to functions of (key, value). Or a function
        of (sys, key) that returns `sys.replace(...)`.
    action_delay [s]: until an action acts, or the range from which each episode draws that.
    observation_noise: the standard deviation of Gaussian noise on what `observe` gives. One
        number, one for each entry, or one for each of the arrays that it joins.
    history: how many of the latest results of `observe` an observation holds, newest first.
    pushes [m/s]: the largest change of speed from random pushes on the robot, or `Pushes(...)`.
    critic_observe(sys, transition): what training's critic sees besides, and the policy does not.
    auto_reset: whether the step that ends an episode also starts the next.
    training: this task's defaults for `steps` and for the options of `apg.SHAC`.
    name: kept in policy files.

    `reset` and `step` are compiled once, with the values that these functions capture then. A
    copy, an adapter and each call of `apg.train` or `apg.evaluate` read those values again.
    """

    def __init__(self, sys: System, **options: Any) -> None:
        check_system(sys)
        validation.check_options(options, [f.name for f in dataclasses.fields(EnvConfig)][1:])
        self.config = config = EnvConfig(sys, **options)
        self.sys, self.name, self.training = sys, config.name, config.training
        self.substeps = checks.positive_integer("substeps", config.substeps)
        # Each substep keeps its accelerations, in float64.
        checks.check_fits("substeps", self.substeps, 8 * max(sys.nv, 1))
        self.episode_length = validation.episode_length(config.episode_length)
        self.action_size = validation.action_size(sys, config.action_size, config.action_to_ctrl)
        self.action_bounds = validation.action_bounds(config.action_bounds, self.action_size)
        self._unpinned_sys = randomization.unpinned(sys, config.randomize)
        self.history = checks.positive_integer("history", config.history)
        self.delay = delays.action_delay(config.action_delay, self.dt, self.episode_length)
        self.pushes = push_schedule(config.pushes, sys.structure, self.dt, self.episode_length)
        self.observation_noise = None
        if config.observation_noise is not None:
            sizes = map(len, jax.eval_shape(self._first_parts, _NO_SEED))
            self.observation_noise = validation.observation_noise(
                config.observation_noise, [*sizes]
            )
        checks.check_fits("history", self.history, 16)  # two observations, of one entry at least
        first: EnvState = jax.eval_shape(self._try_functions, _NO_SEED)
        self.observation_size = len(first.obs)
        self.critic_observation_size = len(first.critic_obs) if config.critic_observe else 0
        self.state_bytes = bytes_of(first)

    @functools.cached_property
    def _reset(self) -> Callable[..., Any]:
        return jax.jit(full_precision(self._start_episode))

    @functools.cached_property
    def _step(self) -> Callable[..., Any]:
        return jax.jit(full_precision(self._step_and_auto_reset))

    @property
    def dt(self) -> float:
        """The time [s] between actions."""
        return self.substeps * self.sys.structure.timestep

    def __repr__(self) -> str:
        sizes = f"observation_size={self.observation_size}, action_size={self.action_size}"
        name = f"{self.name!r}, " if self.name else ""
        return f"Env({name}{sizes}, dt={self.dt:g})"

    def replace(self, **changes: Any) -> Env:
        """A copy with these arguments changed. It compiles anew, and is differentiable in `sys`.

        A new `reward` also replaces the old `shaped_reward`.
        """
        stale: Options = {"shaped_reward": None} if "reward" in changes else {}
        return Env(**{**vars(self.config), **stale, **changes})

    def reset(self, key: Any) -> EnvState:
        """The start of an episode, from a JAX key of either kind, or an integer seed."""
        start: EnvState = self._reset(validation.seed_of(key))
        return start

    def step(self, s: EnvState, action: ArrayLike) -> EnvState:
        """Apply `action` (action_size,) for `substeps` steps of physics.

        Raises `ContactOverflowError` beyond the default `max_contacts`. A traced step then gives a
        reward and an observation of NaN, and starts no new episode.
        """
        checks.check_type("The first argument of step", s, EnvState, "env.reset(key)")
        if (s.pending is None) != (self.delay is None):
            raise ArgumentError("s is from an environment with another action_delay. Call reset.")
        after: EnvState = self._step(s, self._checked_action(action))
        capacity.check_overflow(self.sys.structure, after.state)
        return after

    def system(self, s: EnvState) -> System:
        """The system of this episode, with its random parameters."""
        return self._with_parameters(s.parameters)

    def observation(self, state: State, task: Any = None, action: ArrayLike | None = None) -> Array:
        """What `observe` gives at a reset, for a state of another plant, with no noise or history.

        action (action_size,): the last one, if `observe` reads `transition.action`.
        """
        transition = self._reset_transition(checked(self.sys.structure, state), task, _NO_SEED)
        if action is not None:
            transition = dataclasses.replace(transition, action=self._checked_action(action))
        return jnp.concatenate(self._parts(self.sys, transition))

    def ctrl(self, state: State, action: ArrayLike) -> Array:
        """The control (nu,) that `action` (action_size,) stands for in this state."""
        return self._ctrl(self.sys, state, self._checked_action(action))

    @fresh_traces()
    def advance(self, s: EnvState, action: Array) -> tuple[EnvState, Array]:
        """A `step` with no reset, and its shaped reward (). Internal, for training."""
        sys = self.system(s)
        transition, pending = self._simulate(sys, s, action)
        reward, shaped, ends, task = self._outcome(sys, transition)
        transition = dataclasses.replace(transition, task=task)
        newest, critic_obs = self._observe(sys, transition, s.key, s.steps + 1)
        obs = jnp.concatenate([newest, s.obs[: -len(newest)]]) if self.history > 1 else newest
        seen = obs, critic_obs

        # A step that is not finite terminates the episode, with no reward and the old observation.
        state = transition.state
        finite = jnp.isfinite(
            sum(x.sum() for x in jax.tree.leaves((seen, pending, reward, shaped)))
        )
        finite &= state.flags & Flag.DIVERGED.value == 0
        terminated, (obs, critic_obs) = ends | ~finite, pick(finite, seen, (s.obs, s.critic_obs))
        reward, shaped = jnp.where(finite, reward, 0.0), jnp.where(finite, shaped, 0.0)
        # A step with too many contacts gives NaN, so that it cannot pass for a valid one.
        if capacity.overflow_is_fatal(sys.structure):
            state = overflow.flagged(sys, state, ~finite)
            void = jnp.where(overflow.has_overflowed(sys.structure, state), jnp.nan, 1.0)
            obs, reward, shaped = void * obs, void * reward, void * shaped
        truncated = (s.steps + 1 >= self.config.episode_length) & ~terminated
        after = dataclasses.replace(
            s,
            obs=obs,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            diverged=~finite,
            final_obs=obs,
            state=state,
            task=task,
            steps=s.steps + 1,
            critic_obs=critic_obs,
            final_critic_obs=critic_obs,
            pending=pending,
        )
        return after, shaped

    def restart(self, s: EnvState) -> EnvState:
        """The start of the episode that follows this one. Internal, for training."""
        return self._start_episode(jax.random.key_data(_Stream.NEXT_EPISODE.key(s.key)))

    def _with_parameters(self, parameters: dict[str, Any]) -> System:
        return dataclasses.replace(self._unpinned_sys, **parameters) if parameters else self.sys

    def _checked_action(self, action: ArrayLike) -> Any:
        action = checks.as_floats("action", action)
        checks.check_shape("action", action, (self.action_size,), "this environment")
        return action

    def _ctrl(self, sys: System, state: State, action: Array) -> Array:
        low, high = self.action_bounds
        action, action_to_ctrl = clamp(action, low, high), self.config.action_to_ctrl
        if action_to_ctrl is None:
            ctrl_low, ctrl_high = jnp.asarray(sys.actuator_ctrlrange, float).T
            return jnp.add(ctrl_low, (ctrl_high - ctrl_low) * (action - low) / (high - low))
        signatures = ((action,), (sys, action), (sys, state, action))
        arguments = next(args for args in signatures if checks.accepts(action_to_ctrl, len(args)))
        return jnp.asarray(
            checks.as_floats("action_to_ctrl's result", action_to_ctrl(*arguments), (sys.nu,))
        )

    def _simulate(
        self, sys: System, s: EnvState, action: Array
    ) -> tuple[Transition, delays.PendingActions | None]:
        """Take `substeps` steps of physics under the actions that have arrived, and any push."""
        before = driven = checked(self.sys.structure, s.state)
        to_ctrl, ctrls, pending = functools.partial(self._ctrl, sys, before), None, s.pending
        if pending is None:
            driven = dataclasses.replace(driven, ctrl=to_ctrl(action))
        else:
            ctrls, pending = delays.send(pending, action, to_ctrl, before.ctrl, self.substeps)
        if self.pushes:
            push = self.pushes.force(sys, _Stream.PUSHES.key(s.key), s.steps)
            driven = dataclasses.replace(driven, xfrc_applied=before.xfrc_applied + push)
        state, evaluated, contacts = holding.hold(sys, driven, self.substeps, ctrls)
        state = dataclasses.replace(state, xfrc_applied=before.xfrc_applied)
        key = jax.random.fold_in(_Stream.NOISE.key(s.key), s.steps + 1)
        fields = before, state, action, s.task, key, evaluated, self.dt, (sys, contacts)
        return Transition(*fields), pending

    def _parts(self, sys: System, transition: Transition, name: str = "observe") -> list[Array]:
        return validation.observation_parts(getattr(self.config, name)(sys, transition), name)

    def _observe(
        self, sys: System, transition: Transition, seed: Array, steps: Any
    ) -> tuple[Array, Array | None]:
        """What `observe` gives, with its noise, and what `critic_observe` gives."""
        obs = jnp.concatenate(self._parts(sys, transition))
        if self.observation_noise is not None:
            key = jax.random.fold_in(_Stream.OBSERVATION_NOISE.key(seed), steps)
            obs += self.observation_noise * jax.random.normal(key, obs.shape)
        if self.config.critic_observe is None:
            return obs, None
        return obs, jnp.concatenate(self._parts(sys, transition, "critic_observe"))

    def _outcome(self, sys: System, transition: Transition) -> tuple[Array, Array, Array, Any]:
        """The reward, the shaped reward, whether the task terminates, and the next `task`."""
        config, scalar = self.config, functools.partial(validation.scalar_result, sys, transition)
        reward = scalar("reward", config.reward).astype(float)
        shaped = scalar("shaped_reward", config.shaped_reward) if config.shaped_reward else reward
        ends = scalar("terminate", config.terminate) if config.terminate else jnp.array(False)
        task = transition.task
        if config.update:
            task = validation.update_result(config.update(sys, transition), task)
        return reward, shaped.astype(float), ends.astype(bool), task

    def _reset_transition(self, state: State, task: Any, seed: Any) -> Transition:
        key = jax.random.fold_in(_Stream.NOISE.key(seed), 0)
        return Transition(state, state, jnp.zeros(self.action_size), task, key, state, self.dt)

    def _first_transition(self, sys: System, seed: Array) -> Transition:
        state, task = validation.reset_result(sys, self.config.reset(sys, _Stream.RESET.key(seed)))
        return self._reset_transition(state, task, seed)

    @fresh_traces()
    def _first_parts(self, seed: Array) -> list[Array]:
        return self._parts(self.sys, self._first_transition(self.sys, seed))

    @fresh_traces()
    def _start_episode(self, seed: Array) -> EnvState:
        key = _Stream.PARAMETERS.key(seed)
        parameters = randomization.sample_parameters(self.sys, self.config.randomize, key)
        sys = self._with_parameters(parameters)
        first = self._first_transition(sys, seed)
        newest, critic_obs = self._observe(sys, first, seed, 0)
        obs, false = jnp.tile(newest, self.history), jnp.array(False)
        pending = (
            self.delay.start(_Stream.DELAY.key(seed), self.action_size) if self.delay else None
        )
        return EnvState(
            obs=obs,
            reward=jnp.zeros(()),
            terminated=false,
            truncated=false,
            diverged=false,
            final_obs=obs,
            state=first.state,
            task=first.task,
            steps=jnp.int32(0),
            parameters=parameters,
            key=seed,
            critic_obs=critic_obs,
            final_critic_obs=critic_obs,
            pending=pending,
        )

    def _step_and_auto_reset(self, s: EnvState, action: Array) -> EnvState:
        stepped = self.advance(s, action)[0]
        if not self.config.auto_reset:
            return stepped

        def restarted() -> EnvState:
            return with_outcome(self.restart(stepped), stepped)

        should_reset = stepped.done & ~overflow.has_overflowed(self.sys.structure, stepped.state)
        after: EnvState = jax.lax.cond(should_reset, restarted, lambda: stepped)
        return after

    def _try_functions(self, seed: Array) -> EnvState:
        """Call each of the user's functions, so that a mistake shows now. Returns a first state."""
        s: EnvState = self._reset(seed)
        self._ctrl(self.sys, s.state, jnp.zeros(self.action_size))
        self._outcome(self.sys, self._reset_transition(s.state, s.task, seed))
        return s
