"""`library`: check what is to be exported, compile it, and write its folder."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kinegrad import archives, checks
from kinegrad.archives import Location
from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.libraries import driver, targets
from kinegrad.compiler.libraries.interface import LibraryInterface
from kinegrad.compiler.snapshots import Snapshot
from kinegrad.control.mpc.closed_loop.controller import Controller, task_and_budget
from kinegrad.control.mpc.closed_loop.receding_horizon import PlanningTask
from kinegrad.control.solvers.ilqr.driver import ILQR, RealTimeILQR
from kinegrad.errors import ArgumentError, UnsupportedError
from kinegrad.estimators.filtering.base import Filter
from kinegrad.estimators.filtering.ekf import EKF
from kinegrad.export import controllers, folders, policies
from kinegrad.export.estimators import FilterFunctions
from kinegrad.export.sources import SourceWriter
from kinegrad.learning.policy.policies import Policy
from kinegrad.numerics.jax_shims import is_eager

# A library of such a name would hide a function, a header or a library that programs need.
_TAKEN_NAMES = {
    *("c", "m", "dl", "rt", "gcc", "pthread", "sem", "timer", "thrd", "tss", "cnd", "mtx"),
    *("math", "time", "stdio", "stdlib", "string", "signal", "sched", "features", "limits"),
    *("stddef", "stdarg", "stdint", "errno", "unistd", "assert"),
}


def library(
    source: Controller | Policy | Filter,
    folder: Location,
    *,
    name: str = "robot",
    target: str | None = None,
) -> Path:
    """Write a static library for C, with a header, a CMake file and an example. Returns the folder.

    source: an `mpc.Controller` with iLQR, a policy, or a `filters.EKF`. It is left as it is.
    folder: it may hold nothing but an earlier export of this name, and is created if it is missing.
    name: a C identifier, with which every name in the library begins.
    target: "aarch64-linux-gnu", "x86_64-linux-gnu" (with AVX2), "x86_64_v2-linux-gnu" (without) or
        "x86_64_v4-linux-gnu" (with AVX-512). By default, the fastest that this machine runs.

    It needs no C compiler. What cannot be exported raises `UnsupportedError`, which names it.
    """
    folder, target = archives.as_path("folder", folder), _target_name(target)
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
        raise ArgumentError(f'name must be a C identifier, such as "go2", not {name!r:.60}.')
    if name in _TAKEN_NAMES:
        raise ArgumentError(f"The name {name} is taken by the C library. Choose another.")
    if not is_eager():
        raise ArgumentError("A library cannot be exported under jit, vmap or grad.")
    folders.check(folder, name)
    interface, sources, suspects = _described(source)
    texts = sources(SourceWriter(name, target, interface))
    try:
        code = driver.compile_library(interface, name, target)
    except NotCompilableError as error:
        reasons = ((part, driver.obstacle(fn, name, target)) for part, fn in suspects.items())
        whole = f"This {type(source).__name__}", error
        part, reason = next((x for x in reasons if x[1]), whole)
        raise UnsupportedError(
            f"{part} cannot be exported, since {reason}. Only what runs as a native kernel can: "
            'see "Falling back to XLA" in docs/architecture.md.'
        ) from None
    folders.write(folder, name, code, texts)
    return folder


def _target_name(target: Any) -> str:
    if target is None and (target := targets.of_this_machine()) is None:
        raise UnsupportedError(
            "A library runs on Linux, on x86-64 or AArch64, and this machine is neither. Give the "
            f"robot's as target: one of {', '.join(targets.EXTENSIONS)}."
        )
    name = re.sub("-(unknown|pc)-", "-", str(target))
    if name not in targets.EXTENSIONS:
        known = ", ".join(targets.EXTENSIONS)
        raise ArgumentError(f"There is no target {target!r:.60}. Choose from: {known}.")
    return name


_Suspects = dict[str, Callable[[], Any]]  # the user's own functions, by what a message calls them


def _described(
    source: Any,
) -> tuple[LibraryInterface, Callable[[SourceWriter], dict[str, str]], _Suspects]:
    if isinstance(source, Controller):
        task, iterations = _exportable_task(source)
        interface = controllers.interface(task, iterations)
        return interface, lambda w: w.controller(task, iterations), dict(_own_functions(task))
    if isinstance(source, Policy):
        return policies.interface(source), lambda w: w.policy(source), {}
    if type(source) is EKF:
        functions, point = FilterFunctions(source), source.start().point
        sensors: _Suspects = {"The function of sensors": lambda: functions.model.measure(point)}
        return functions.interface(), lambda w: w.filter(source), sensors
    if isinstance(source, Filter):
        raise UnsupportedError(f"{type(source).__name__} cannot be exported. Use filters.EKF.")
    raise ArgumentError(
        f"source must be an mpc.Controller, a policy or an EKF, not {checks.name_of(source)}."
    )


def _exportable_task(controller: Controller) -> tuple[PlanningTask, tuple[int, int]]:
    task, budget = task_and_budget(controller)
    if type(task.solver) not in (ILQR, RealTimeILQR):
        raise UnsupportedError(
            f"A controller with the solver {type(task.solver).__name__} cannot be exported. Use "
            "mpc.ILQR, which is the default."
        )
    if budget.seconds is not None:
        raise UnsupportedError(
            "A controller with a time_budget cannot be exported, since a library reads no clock. "
            "Give it max_iterations instead, or no budget at all."
        )
    return task, (budget.first or budget.per_call, budget.per_call)


def _own_functions(task: PlanningTask) -> Iterator[tuple[str, Callable[[], Any]]]:
    options, state = task.options, task.sys.state()
    costs = [options[name] for name in ("cost", "final_cost") if name in options]
    parts = {f"The cost term '{term.name}'": term for cost in costs for term in cost.terms}
    parts |= {f"The constraint '{x.name}'": x for x in options.get("constraints", ())}
    parts["The function of dynamics"] = options.get("dynamics")
    for label, part in parts.items():
        if isinstance(getattr(part, "fn", None), Snapshot):
            yield label, functools.partial(part, task.sys, state, state.ctrl)
