"""Keeps the page's widgets and the controller's values equal, whichever of them changes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from kinegrad.errors import ArgumentError
from kinegrad.view.dashboard.subject import Subject

Guard = Callable[[], AbstractContextManager[None]]


@dataclass
class _Binding:
    name: str
    index: Any
    show: Callable[[np.ndarray], None]
    shown: np.ndarray


class ValueEditor:
    """values: those on the page. refusal: why the last edit was refused, if it was."""

    def __init__(self, controller: Subject, guard: Guard) -> None:
        self._controller, self._guard = controller, guard
        self._bindings: list[_Binding] = []
        self._edited: set[str] = set()  # since the last `show`
        self.lock = threading.RLock()  # between viser's thread and the one that draws
        self.values, self.refusal = controller.tunables, ""

    def handler(self, act: Callable[[Any], object]) -> Callable[[Any], Any]:
        """A callback of viser's for what a user does. As a coroutine, it gets events in order."""

        async def callback(event: Any) -> None:
            if event.client is not None:  # or else it is the echo of a change that we made
                with self._guard(), self.lock:
                    act(event)

        return callback

    def bind(
        self, name: str, index: Any, show: Callable[[np.ndarray], None]
    ) -> Callable[[Any], None]:
        """Have a widget `show` the part `index` of a value. Returns the function that sets it."""
        binding = _Binding(name, index, show, np.array(self.values[name][index]))
        shape = self.values[name].shape
        self._bindings.append(binding)
        show(binding.shown)

        def assign(part: Any) -> None:
            value = self._controller.tunables.get(name)
            if value is None or value.shape != shape:
                return  # the task has changed, and the page is about to
            edited = value.astype(float)
            edited[index] = part
            if self.tune({name: edited}):
                # Showing a widget its own value would make it jump back while it is dragged.
                binding.shown = np.array(edited.astype(value.dtype)[index])

        return assign

    def tune(self, values: dict[str, np.ndarray]) -> bool:
        try:
            self._controller.tune(values)
        except ArgumentError as error:
            self.refusal = str(error)
        else:
            self.refusal = ""
            self._edited.update(values)
        return not self.refusal

    def show(self, values: dict[str, np.ndarray]) -> None:
        changed = {k for k, x in values.items() if x.tobytes() != self.values[k].tobytes()}
        changed, self.values, self._edited = changed | self._edited, values, set()
        for binding in self._bindings:
            if binding.name in changed:
                part = np.array(values[binding.name][binding.index])
                if not np.array_equal(part, binding.shown):
                    binding.shown = part
                    binding.show(part)

    def start_over(self, values: dict[str, np.ndarray]) -> None:
        self.values, self._bindings = values, []
