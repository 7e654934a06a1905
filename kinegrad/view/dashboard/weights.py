"""Logarithmic sliders for weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from kinegrad.view.dashboard.editor import ValueEditor

MAX_ENTRIES = 64  # of an array that gets a widget for each
_DECADES = 3.0  # to each side
_OFF = -3.4  # the left end, where a weight is zero
_MARKS = ((_OFF, "0"), (-2.0, "÷100"), (0.0, "×1"), (2.0, "×100"))  # noqa: RUF001
# viser's box beside a slider would show the logarithm, and its labels break at a decimal point.
# Only these sliders have so many marks.
_MARKED = ".mantine-Slider-markWrapper + * + * + .mantine-Slider-markWrapper"
STYLE = (
    f".mantine-Slider-root:has({_MARKED}) + *, "
    f".mantine-Flex-root:has(> * > * > * > .mantine-Slider-root {_MARKED}) wbr {{display: none}}"
)


def _largest(weights: np.ndarray) -> float:
    return float(weights.flat[np.abs(weights).argmax()])


class _WeightSlider:
    """Scales some entries of a weight together. Its label gives the largest of them."""

    def __init__(self, gui: Any, editor: ValueEditor, name: str, index: Any, label: str) -> None:
        whole, self._label = editor.values[name], label
        self._middle = _largest(np.array(whole[index])) or _largest(whole) or 1.0
        self._ratios = np.ones(np.shape(whole[index]))  # which outlast a visit to zero
        self._slider = gui.add_slider(label, _OFF, _DECADES, 0.02, 0.0, marks=_MARKS, hint=name)
        self._assign = editor.bind(name, index, self._show)
        self._slider.on_update(editor.handler(self._moved))

    def _text(self, weight: float) -> str:
        return f"{self._label}: {float(f'{weight:.3g}'):g}"

    def _show(self, weights: np.ndarray) -> None:
        position = _OFF
        if largest := _largest(weights):
            self._ratios = weights / largest
            if not 10**-_DECADES <= largest / self._middle <= 10**_DECADES:
                self._middle = largest
            position = float(np.log10(largest / self._middle))
        self._slider.value, self._slider.label = position, self._text(largest)

    def _moved(self, _: Any) -> None:
        position = self._slider.value
        largest = self._middle * 10 ** min(max(position, -_DECADES), _DECADES)
        if position < (_OFF - _DECADES) / 2:
            largest = 0.0
        elif abs(position) > 1e-9:
            largest = float(f"{largest:.3g}")
        self._assign(np.vectorize(lambda x: float(f"{x:.12g}"))(largest * self._ratios))
        self._slider.label = self._text(largest)


def add_weights(gui: Any, editor: ValueEditor, names: list[str]) -> None:
    """A slider for each weight, and below them one for each entry of those that are arrays."""
    labels = {name: name.removesuffix(".weight") for name in names}
    for name, label in labels.items():
        _WeightSlider(gui, editor, name, ..., label)
    for name, label in labels.items():
        if 1 < (weight := editor.values[name]).size <= 4 * MAX_ENTRIES:
            with gui.add_folder(f"{label}, by entry", expand_by_default=False):
                for index in np.ndindex(weight.shape):
                    _WeightSlider(gui, editor, name, index, str(list(index)))
