"""The header, the example and the CMake file of a library, from the texts in `templates/`."""

from __future__ import annotations

import string
from importlib import metadata, resources
from typing import Any

import jax
import numpy as np

from kinegrad.compiler.libraries.interface import ErrorCode, LibraryInterface, NamedValues
from kinegrad.control.costs import defaults
from kinegrad.control.mpc.closed_loop.health import Health
from kinegrad.control.mpc.closed_loop.receding_horizon import PlanningTask
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System
from kinegrad.estimators.filtering.base import Filter, model_and_noise
from kinegrad.export import c_state, c_text
from kinegrad.export.controllers import BAD_CLOCK
from kinegrad.learning.policy.policies import Policy

_ERRORS = {
    ErrorCode.NULL_ARGUMENT: "A pointer is NULL.",
    ErrorCode.UNKNOWN_NAME: "No value has this name.",
    ErrorCode.WRONG_SIZE: "The count is not the value's size.",
    ErrorCode.INVALID_VALUE: "Python would refuse it too, as it does a NaN or a negative weight.",
    ErrorCode.FIXED_AT_EXPORT: "The value is read-only, or a changed entry is compiled in.",
}
_CONTROLLER_HEALTH = {
    "STALE_PLAN": "The control comes from the second half of a plan, or there is no good plan.",
    "CONSTRAINT_VIOLATED": "A constraint is violated, is about to be, or cannot be met.",
    "SOLVE_FAILED": "The last replan failed, so the last good plan stays in force.",
    "BAD_MEASUREMENT": "The state is not finite, or has diverged. The last plan gave the control.",
    "BAD_CLOCK": "The time ran backwards, or stood still between two replans. Only a replan may be "
    "given an older state than the other function was.",
}
_POLICY_HEALTH = {
    "BAD_MEASUREMENT": "The observation is not finite. The last good action is repeated, or at "
    "first the middle of the bounds is taken."
}
_FILTER_HEALTH = {
    "SOLVE_FAILED": "The estimate diverged, or had too many contacts. The last one stays.",
    "BAD_MEASUREMENT": "No entry of the measurement is finite. Or the control is not finite, and "
    "the last one was used.",
}
_BITS = {"BAD_CLOCK": BAD_CLOCK} | {str(flag.name): flag.value for flag in Health}


class SourceWriter:
    """Each public method gives the text of every file, by its name."""

    def __init__(self, name: str, target: str, interface: LibraryInterface) -> None:
        self._name, self._prefix, self._interface = name, name.upper(), interface
        self._words = {"name": name, "NAME": name.upper(), "target": target}

    def controller(self, task: PlanningTask, iterations: tuple[int, int]) -> dict[str, str]:
        home = task.options.get("goal") or defaults.default_goal(task.sys)
        constants = self._model(task.sys, home) + self._macros(
            "The knots of a plan, the time between them [s], and the delay that it allows for [s].",
            HORIZON=task.horizon,
            DT=task.dt,
            LATENCY=task.latency,
        )
        has_targets = "joint_targets" in self._interface.functions
        threads = "Any thread may call these. Feedback keeps to the old plan until the next replan."
        functions = self._filled(
            "controller.h",
            health=self._health(_CONTROLLER_HEALTH),
            state=self._state(task.sys),
            first=iterations[0],
            later=iterations[1],
            joint_targets=self._filled("joint_targets.h") * has_targets,
            values=self._values("controller", threads),
        )
        return self._files("controller", "a model-predictive controller", constants, functions)

    def policy(self, policy: Policy) -> dict[str, str]:
        low, high = np.asarray(policy.bounds, float)
        constants = self._macros(
            "The lengths of an observation, the history and an action, and the action's bounds.",
            OBSERVATION_SIZE=policy.frame_size,
            HISTORY=policy.history,
            ACTION_SIZE=policy.action_size,
            ACTION_LOW=low,
            ACTION_HIGH=high,
        )
        functions = self._filled("policy.h", health=self._health(_POLICY_HEALTH))
        return self._files("policy", "a trained policy", constants, functions, "float32")

    def filter(self, estimator: Filter) -> dict[str, str]:
        model = model_and_noise(estimator)[0]
        home = defaults.default_goal(model.sys)
        constants = self._model(model.sys, home) + self._macros(
            "The time between measurements [s]. The sensors in a measurement, where each begins, "
            "and their readings at home. The tracked parameters. The rows of the covariance: "
            "position (nv), velocity (nv), activation (na) and parameters.",
            DT=estimator.dt,
            MEASUREMENT_SIZE=model.outputs,
            SENSOR_NAMES=[*model.parts],
            SENSOR_ADDRESSES=[part.start for part in model.parts.values()],
            HOME_MEASUREMENT=np.nan_to_num(jax.jit(model.measure)(estimator.start(home).point)),
            PARAMETER_NAMES=estimator.names,
            COVARIANCE_SIZE=model.size,
        )
        functions = self._filled(
            "filter.h",
            health=self._health(_FILTER_HEALTH),
            state=self._state(model.sys),
            values=self._values(
                "filter", "One thread at a time may use an instance, with any call."
            ),
        )
        return self._files("filter", "an extended Kalman filter", constants, functions)

    def _filled(self, template: str, **words: Any) -> str:
        text = (
            resources.files(__package__).joinpath("templates", f"{template}.in").read_text("utf-8")
        )
        return string.Template(text).substitute(self._words | words)

    def _files(
        self, kind: str, summary: str, constants: str, functions: str, precision: str = ""
    ) -> dict[str, str]:
        header = self._filled(
            "common.h",
            kind=kind,
            summary=summary,
            version=metadata.version("kinegrad"),
            precision=precision or jax.numpy.result_type(float).name,
            constants=constants.rstrip() + "\n",
            errors=c_text.enumeration(
                {f"{self._prefix}_{k.name}": (k.value, x) for k, x in _ERRORS.items()}
            ),
            functions=functions.rstrip() + "\n",
        )
        return {
            f"{self._name}.h": header,
            "example.c": self._filled(
                "example.c", kind=kind, body=self._filled(f"{kind}.c").rstrip()
            ),
            "CMakeLists.txt": self._filled("CMakeLists.txt"),
        }

    def _macros(self, comment: str, **values: Any) -> str:
        lines = [
            c_text.initializer(f"{self._prefix}_{name}", x)
            if np.iterable(x)
            else f"#define {self._prefix}_{name} {np.asarray(x).item()!r}\n"
            for name, x in values.items()
        ]
        return "".join([c_text.comment(comment), *lines, "\n"])

    def _model(self, sys: System, home: State) -> str:
        sizes = ("nq", "nv", "nu", "na", "njnt", "nbody", "nmocap", "neq")
        return self._macros(
            "The model's sizes, as in MjModel.", **{k.upper(): getattr(sys, k) for k in sizes}
        ) + self._macros(
            "Initialisers for arrays: the names in the model's order, where each joint begins in "
            "qpos and in qvel, and the pose of the goal or of the first keyframe.",
            ACTUATOR_NAMES=sys.names("actuator"),
            JOINT_NAMES=sys.names("joint"),
            BODY_NAMES=sys.names("body"),
            JOINT_QPOS_ADDRESSES=sys.jnt_qposadr,
            JOINT_DOF_ADDRESSES=sys.jnt_dofadr,
            HOME_QPOS=np.asarray(home.qpos),
        )

    def _health(self, meanings: dict[str, str]) -> str:
        return c_text.enumeration(
            {f"{self._prefix}_{k}": (_BITS[k], x) for k, x in meanings.items()}
        )

    def _state(self, sys: System) -> str:
        lines = [
            f"    double {name}{f'[{self._prefix}_{length}]' if length else ''}; /* {comment} */"
            for name, (length, comment) in c_state.fields(sys.structure).items()
        ]
        return self._filled("state.h", fields="\n".join(lines))

    def _values(self, kind: str, threads: str) -> str:
        values: NamedValues | None = self._interface.values
        assert values is not None
        rows = [
            f" *   {c_text.string(name):<44} {size}"
            + " or 1" * (name in values.scalable and size > 1)
            for name, size in values.sizes.items()
        ]
        return self._filled("values.h", kind=kind, threads=threads, table="\n".join(rows))
