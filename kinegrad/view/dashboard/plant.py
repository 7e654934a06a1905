"""The simulated plant, under a twin of the controller, so that the user's own stays free."""

from __future__ import annotations

import dataclasses
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from kinegrad.dynamics.model.state import Flag, State
from kinegrad.dynamics.packing import packed, unpacked
from kinegrad.dynamics.queries.floating_base import floating_joints
from kinegrad.dynamics.simulation import step
from kinegrad.dynamics.system import System
from kinegrad.view.dashboard.subject import ChangeWatch, Probe, Subject, shapes_of

_IDLE_PERIOD = 0.02  # [s]
_MAX_LAG = 0.05  # [s] behind the wall clock that are made up for


class Push(NamedTuple):
    body: int
    force: np.ndarray  # (3,) [N], in world axes, on its centre of mass
    until: float  # [s] since the start


def default_start(sys: System, probe: Probe) -> State:
    """A walk's stance, the keyframe "home", a floating robot's first keyframe, or `qpos0`."""
    if (qpos := probe.stance()) is not None:
        return sys.state(qpos=qpos)
    names = sys.names("keyframe")
    if "home" in names:
        return sys.state("home")
    floats = floating_joints(sys.structure).any()
    return sys.state(0 if floats and names and names[0] != "goal" else None)


@jax.jit
def _advance(sys: System, state: State, ctrls: jax.Array, wrenches: jax.Array) -> State:
    """The state after `ctrls` (T, nu). It keeps no trace of the `wrenches` (nbody, 6)."""
    sys = unpacked(sys)
    pushed = dataclasses.replace(state, xfrc_applied=state.xfrc_applied + wrenches)
    end, _ = jax.lax.scan(lambda x, ctrl: (step(sys, x, ctrl), None), pushed, ctrls)
    return dataclasses.replace(end, xfrc_applied=state.xfrc_applied)


class SimulatedPlant:
    """Calls the twin once a knot. Building it compiles all that `run` needs.

    Any thread may set `paused`, and call `push`, `reset` and `stop`.
    """

    def __init__(self, controller: Subject, start: State) -> None:
        self._controller, self._probe, self._start = controller, controller._probe_(), start
        self._sys, self._timestep = packed(controller.sys), controller.sys.structure.timestep
        self._substeps = round(self._probe.dt / self._timestep)
        self._watch, self._stopped = ChangeWatch(self._probe), threading.Event()
        self._push: Push | None = None
        self.paused = self._must_reset = False
        self.twin = self._new_twin()
        self._begin()
        self._stepped(np.zeros((self._substeps, len(start.ctrl)), start.ctrl.dtype))

    def push(self, body: int, force: np.ndarray, duration: float) -> None:
        self._push = Push(body, force, self.elapsed + duration)

    def reset(self) -> None:
        self._must_reset = True

    def stop(self) -> None:
        self._stopped.set()

    @property
    def elapsed(self) -> float:
        return self._knots * self._probe.dt

    @property
    def present_push(self) -> Push | None:
        push = self._push
        return push if push and self.elapsed < push.until - self._timestep / 2 else None

    def run(self, report: Callable[[State, Subject], None]) -> None:
        """Until `stop`, and no faster than real time. It reports each state that it comes to."""
        due = time.perf_counter()
        try:
            while not self._stopped.wait(max(due - time.perf_counter(), 0.0)):
                if self._must_reset:
                    self._must_reset = False
                    self._replace_twin()
                    self._begin()
                    report(self._state, self.twin)
                if self.paused or self.failure:
                    due = time.perf_counter() + _IDLE_PERIOD
                    continue
                self._copy_tuning()
                self._cycle()
                report(self._state, self.twin)
                due = max(due + self._probe.dt, time.perf_counter() - _MAX_LAG)
        finally:
            self.twin.close()

    def _begin(self) -> None:
        self._state, self._knots, self._push, self.failure = self._start, 0, None, ""
        # One control for each step, the oldest first. A part of a step blends two of them.
        whole, self._late_share = divmod(self._probe.latency / self._timestep, 1.0)
        self._in_transit = np.tile(np.asarray(self._start.ctrl), (int(whole) + 1, 1))

    def _new_twin(self) -> Subject:
        twin = self._probe.twin()
        twin.warmup()
        return twin

    def _replace_twin(self) -> None:
        self.twin.close()
        self.twin = self._new_twin()

    def _copy_tuning(self) -> None:
        if self._watch.has_changed():
            new, old = self._controller.tunables, self.twin.tunables
            if shapes_of(new) != shapes_of(old) or self._controller.sys is not self.twin.sys:
                self._replace_twin()
            else:
                self.twin.tune({k: x for k, x in new.items() if x.tobytes() != old[k].tobytes()})

    def _cycle(self) -> None:
        ctrl, count = np.asarray(self.twin(self._state, self.elapsed)), self._substeps
        line = np.concatenate([self._in_transit, np.tile(ctrl, (count, 1))])
        acting = self._late_share * line[:count] + (1 - self._late_share) * line[1 : count + 1]
        state, self._in_transit = self._stepped(acting), line[count:]
        flags = int(np.asarray(state.flags))
        if math.isfinite(np.asarray(state.qpos).sum()) and not flags & Flag.DIVERGED:
            self._state, self._knots = state, self._knots + 1
        elif flags & Flag.CONTACT_OVERFLOW:
            self.failure = "More points touch than max_contacts has room for."
        else:
            self.failure = "The simulation diverged."

    def _stepped(self, ctrls: np.ndarray) -> State:
        wrenches = np.zeros(self._state.xfrc_applied.shape, ctrls.dtype)
        if push := self.present_push:
            wrenches[push.body, :3] = push.force
        state: State = _advance(self._sys, self._state, ctrls, wrenches)
        return state
