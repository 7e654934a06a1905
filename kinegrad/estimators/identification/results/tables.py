"""The table of parameters that a `Fit` prints, and that its report shows."""

from __future__ import annotations

from typing import NamedTuple


class ParameterRow(NamedTuple):
    name: str
    initial: float
    value: float
    std: float
    formula: str = ""  # of a base parameter that has several terms


class ParameterTable(NamedTuple):
    rows: list[ParameterRow]
    undetermined: list[str]  # each direction that the data leave open
    remarks: list[str]
