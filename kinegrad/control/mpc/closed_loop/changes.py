"""Changes to a controller's task, which are compiled in a thread if the plant cannot wait."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from kinegrad.compiler import interpreter
from kinegrad.control.mpc.closed_loop import settings, tuning
from kinegrad.control.mpc.closed_loop.packed_task import PackedTask, refilled
from kinegrad.control.mpc.closed_loop.receding_horizon import PlanningTask
from kinegrad.control.mpc.closed_loop.settings import ControllerSetup
from kinegrad.control.transcription.closures import code_of_functions

_KINDS_KEPT = 16  # of compiled task. Going back to an older one finds its code a little later.
_REPLACES = {"goal": "cost", "cost": "goal"}

Compile = Callable[[PlanningTask], PackedTask]


class _Change(NamedTuple):
    """What one call gave, less what later calls have replaced. It applies as a whole."""

    number: int
    options: dict[str, Any]


class RunningTask(NamedTuple):
    setup: ControllerSetup
    packed: PackedTask | None  # None until it is first used, as `sys` may be traced for `step`
    pending: tuple[_Change, ...] = ()  # oldest first


class _Compilation(NamedTuple):
    base: ControllerSetup
    change: _Change
    result: Future[tuple[ControllerSetup, PackedTask]]
    pool: ThreadPoolExecutor


def _functions(raw: PlanningTask) -> set[Hashable]:
    codes = code_of_functions(tuple(raw.options.values()))
    return {(raw.sys.structure, code) for code in codes}


def _after(pending: tuple[_Change, ...], change: _Change) -> tuple[_Change, ...]:
    """The pending changes with one more, which replaces their options of the same names."""
    kept = []
    for earlier in pending:
        names = {*change.options, *map(_REPLACES.get, change.options)}
        if names.isdisjoint(earlier.options):
            kept.append(earlier)
        elif options := {k: x for k, x in earlier.options.items() if k not in names}:
            kept.append(earlier._replace(options=options))
    return *kept, change


class TaskChanges:
    """Applies at once each change that has compiled code, and compiles the others in their order.

    running: the task in force. A call that succeeds sets it to its result of `applied`.
    """

    def __init__(self, setup: ControllerSetup) -> None:
        self.running = RunningTask(setup, None)
        self._compiled: collections.deque[PackedTask] = collections.deque(maxlen=_KINDS_KEPT)
        self._traced: set[Hashable] = set()  # the user's functions, whose first trace is slow
        self._compilation: _Compilation | None = None
        self._count = 0  # of changes

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares no thread, and compiles what is pending for itself."""
        own = {"_compiled": self._compiled.copy(), "_traced": self._traced.copy()}
        return vars(self) | own | {"_compilation": None}

    @property
    def is_settled(self) -> bool:
        return not (self._compilation or self.running.pending or self.running.packed is None)

    def applied(
        self, options: dict[str, Any], compile_task: Compile, may_wait: Callable[[], bool]
    ) -> RunningTask:
        """The task for a call with these options. It raises the error of any change, once."""
        running, options = self.running, settings.given(options)
        if self._compilation:
            if not (self._compilation.result.done() or options or may_wait()):
                return running
            if self._compilation.result.done() or may_wait():
                running = self._collect(self._compilation)
        changes = running.pending
        if options or running.packed is None:
            self._count += 1
            changes = _after(changes, _Change(self._count, options))
        if len(changes) > 1 and (ready := self._all_without_compiling(running.setup, changes)):
            return RunningTask(*ready)

        setup, packed, pending = running.setup, running.packed, []
        for change in changes:
            try:
                ready = self._without_compiling(setup, change)
                if not ready and may_wait():
                    ready = self._remember(*_compile(setup, change, compile_task))
            except Exception:
                self._forget(change)
                raise
            if ready:
                setup, packed = ready
            else:
                pending.append(change)
        if pending and not self._compilation:
            self._start(setup, pending[0], compile_task)
        return RunningTask(setup, packed, tuple(pending))

    def retune(self, values: Mapping[str, Any]) -> None:
        """Give the task in force these values. It traces and compiles nothing."""
        setup, packed, pending = self.running
        setup = ControllerSetup(*(tuning.with_values(task, values) for task in setup))
        self.running = RunningTask(setup, packed and refilled(packed, setup.task), pending)

    def read_closures_again(self) -> None:
        setup = settings.with_fresh_closures(self.running.setup)
        if setup is not self.running.setup:
            self.running = self.running._replace(setup=setup, packed=None)

    def wait(self) -> None:
        """Until no thread is compiling. The next call finds the result or the error."""
        if self._compilation:
            self._compilation.pool.shutdown()

    def _without_compiling(
        self, old: ControllerSetup, change: _Change
    ) -> tuple[ControllerSetup, PackedTask] | None:
        raw = settings.apply_options(old.raw, change.options)
        if not self._compiled or not _functions(raw) <= self._traced:
            return None
        setup = settings.with_snapshots(old, raw, change.options)
        for like in (self.running.packed, *self._compiled):
            if like and (packed := refilled(like, setup.task)):
                return setup, packed
        return None

    def _all_without_compiling(
        self, old: ControllerSetup, changes: tuple[_Change, ...]
    ) -> tuple[ControllerSetup, PackedTask] | None:
        """Changes may have code only together, as when a call has renewed part of another's."""
        options = {name: x for change in changes for name, x in change.options.items()}
        with contextlib.suppress(Exception):  # one by one, it is known whose error that is
            return self._without_compiling(old, changes[-1]._replace(options=options))
        return None

    def _start(self, base: ControllerSetup, change: _Change, compile_task: Compile) -> None:
        x64 = jax.config.read("jax_enable_x64")

        def work() -> tuple[ControllerSetup, PackedTask]:
            with jax.enable_x64(x64), interpreter.without_pauses():
                return _compile(base, change, compile_task)

        pool = ThreadPoolExecutor(1, thread_name_prefix="kinegrad-compiler")
        self._compilation = _Compilation(base, change, pool.submit(work), pool)
        pool.shutdown(wait=False)

    def _collect(self, compilation: _Compilation) -> RunningTask:
        self.wait()
        self._compilation, (base, change, result, _) = None, compilation
        if result.exception():
            self._forget(change)
        setup, packed = self._remember(*result.result())
        running = self.running
        if running.setup is base and running.pending and running.pending[0] is change:
            self.running = RunningTask(setup, packed, running.pending[1:])
        return self.running

    def _remember(
        self, setup: ControllerSetup, packed: PackedTask
    ) -> tuple[ControllerSetup, PackedTask]:
        self._compiled.appendleft(packed)
        self._traced |= _functions(setup.raw)
        return setup, packed

    def _forget(self, change: _Change) -> None:
        pending = tuple(other for other in self.running.pending if other.number != change.number)
        self.running = self.running._replace(pending=pending)


def _compile(
    base: ControllerSetup, change: _Change, compile_task: Compile
) -> tuple[ControllerSetup, PackedTask]:
    setup = settings.with_changes(base, change.options)
    return setup, compile_task(setup.task)
