"""Differentiable environments. See docs/environments.md.

The adapters need Gymnasium, PyTorch or TorchRL, and are imported on first use.
"""

import importlib
from typing import Any

from kinegrad.dynamics.holding import Forces
from kinegrad.envs.catalogue import create, names
from kinegrad.envs.environment import Env
from kinegrad.envs.pushes import Pushes
from kinegrad.envs.records import EnvState, Transition
from kinegrad.envs.tasks.walking import walking
from kinegrad.errors import KinegradError

__all__ = ["Env", "EnvState", "Forces", "Pushes", "Transition", "create", "names", "walking"]

_ADAPTERS = {
    "GymnasiumEnv": "for_gymnasium",
    "GymnasiumVectorEnv": "for_gymnasium",
    "TorchEnv": "for_torch",
    "to_torch": "for_torch",
    "TorchRLEnv": "for_torchrl",
}


class _MissingPackageError(KinegradError, ImportError):
    pass


def __getattr__(name: str) -> Any:
    if name not in _ADAPTERS:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    try:
        return getattr(importlib.import_module(f"{__name__}.adapters.{_ADAPTERS[name]}"), name)
    except ModuleNotFoundError as error:
        package = _ADAPTERS[name].removeprefix("for_")
        raise _MissingPackageError(f"{name} needs {package}. Run: pip install {package}") from error
