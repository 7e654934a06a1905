"""Tuned values as Python source, which gives the same values to the last bit."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from kinegrad.view.dashboard.subject import Subject


def _literal(value: Any) -> str:
    if value.ndim:
        return f"[{', '.join(map(_literal, value))}]"
    number = value[()]  # NumPy prints the fewest digits that identify it in its own precision
    text = np.format_float_positional(number, trim="0") if value.dtype.kind == "f" else str(number)
    return text if np.isfinite(number) else f'float("{text}")'


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False) if name.isprintable() else repr(name)


def tuned_values_call(controller: Subject) -> str:
    names = controller._probe_().tuned_names()
    values = {name: x for name, x in controller.tunables.items() if name in names}
    lines = "".join(f"    {_quoted(name)}: {_literal(x)},\n" for name, x in values.items())
    return f"controller.tune({{\n{lines}}})" if lines else "controller.tune({})"
