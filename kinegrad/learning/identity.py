"""The identity of a run: all that must be the same for it to resume from a checkpoint.

It leaves out the user's functions, which cannot be compared.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from kinegrad.dynamics.model.parameters import FIELDS
from kinegrad.dynamics.system import System
from kinegrad.envs.randomization import Randomize
from kinegrad.learning.shac.update import Trainer

Identity = dict[str, Any]
_MODEL = "the model's "
_CAPACITY, _DROPS = f"{_MODEL}max_contacts", f"{_MODEL}drops_contacts"
_NOT_PHYSICS = ("names", "pins", "looks", "speed_limits")  # all other fields of `Structure` count


def identity(trainer: Trainer, seed: int) -> Identity:
    """A JSON object with an entry for each item, so that adding an item leaves old files valid."""
    env, noise = trainer.env, trainer.env.observation_noise
    entries = {
        "task": env.name,
        "method": "SHAC" if trainer.has_critic else "BPTT",
        "seed": seed,
        "x64": bool(jax.config.read("jax_enable_x64")),
        "dt": env.dt,
        "episode_length": env.episode_length,
        "action_bounds": _digest(env.action_bounds),
        "randomize": _randomization_ranges(env.config.randomize),
        "action_delay": env.delay and [env.delay.shortest * env.dt, env.delay.longest * env.dt],
        "observation_noise": None if noise is None else _digest(noise),
        "history": env.history,
        "pushes": env.pushes and vars(env.pushes),
        "critic_observe": env.config.critic_observe and "a function",
    }
    model = {_MODEL + name: value for name, value in _model_entries(env.sys).items()}
    settings = {name: repr(value) for name, value in trainer.settings.items()}
    as_json: Identity = json.loads(json.dumps(entries | model | settings))
    return as_json


def first_difference(saved: Identity, present: Identity) -> str | None:
    """The name of the first entry that forbids resuming `saved` as `present`, or None."""
    # A run that was not allowed to drop contacts is the same with any capacity that holds them all.
    kept_all = saved.get(_DROPS) is False
    suffices = kept_all and (not present[_DROPS] or present[_CAPACITY] >= saved.get(_CAPACITY, 0))
    for name, value in saved.items():
        if present.get(name) != value and not (suffices and name in (_CAPACITY, _DROPS)):
            return name
    return None


def _model_entries(sys: System) -> dict[str, Any]:
    s = sys.structure
    names = (field.name for field in dataclasses.fields(s))
    parts = {name: getattr(s, name) for name in names if name not in _NOT_PHYSICS}
    # The order of the pairs and the hulls' tables of neighbours only speed up collision detection.
    parts["contact_pairs"] = np.unique(s.contact_pairs, axis=0)
    parts["hulls"] = s.hulls["vert"]
    parts = {**parts.pop("sizes"), **parts.pop("tables"), **parts}
    entries: Identity = {name: _digest(getattr(sys, name)) for name in FIELDS}
    for name, value in parts.items():
        if isinstance(value, np.ndarray):
            entries[name] = _digest(value)
        else:
            entries[name] = value if isinstance(value, int | float | str) else repr(value)
    return entries


def _randomization_ranges(rules: Randomize) -> Any:
    if not isinstance(rules, Mapping):
        return None if rules is None else "a function"
    ranges = {
        name: "a function" if callable(rule) else np.asarray(rule, float).tolist()
        for name, rule in rules.items()
    }
    return ranges or None


def _digest(numbers: Any) -> str:
    """A short hash of the values in float32, so that two machines' rounding does not change it."""
    return hashlib.sha256(np.asarray(numbers, np.float32).tobytes()).hexdigest()[:8]
