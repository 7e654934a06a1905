"""The registry of tasks: `create` builds one from its name."""

from __future__ import annotations

from typing import Any

from kinegrad import checks
from kinegrad.envs.environment import Env
from kinegrad.envs.tasks import twins
from kinegrad.envs.tasks.builtin import TASKS


def names() -> tuple[str, ...]:
    """The built-in tasks, and then the twins of Gymnasium's."""
    return (*TASKS, *twins.TWINS)


def create(name: str, **changes: Any) -> Env:
    """The task of this name, with any arguments of `Env` changed."""
    if name not in names():
        raise checks.unknown_name("task", name, names())
    options = TASKS[name]() if name in TASKS else twins.twin(name)
    return Env(**{**options, "name": name, **changes})


def as_env(env: Env | str) -> Env:
    """An adapter's argument, which may be a task's name."""
    if isinstance(env, str):
        return create(env)
    checks.check_type("env", env, Env, "a task's name, envs.create(name) or envs.Env(...)")
    return env
