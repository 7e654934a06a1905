"""Merges signals that were sampled on separate clocks, and so fill different rows of a table."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

MAX_INTERVALS = 5.0  # a longer wait for a sample, as a multiple of the usual one, is a gap
_SPARSE = 0.45  # of two clocks, one leaves at least about this share of the rows empty


class Merged(NamedTuple):
    time: np.ndarray
    table: np.ndarray
    gap: float  # [s]


def are_separate(table: np.ndarray) -> bool:
    missing = np.isnan(table).sum(0)
    return bool(np.any((missing > max(_SPARSE * len(table), 1)) & (missing < len(table))))


def merge(time: np.ndarray, table: np.ndarray, kinds: np.ndarray, gap: float | None) -> Merged:
    """A row for each distinct time, from when every input and some measurement have begun.

    A measurement stays NaN where it was not sampled. A control is held until the next one, since
    commands are often sent only when they change. A measured torque is held for at most a gap.
    kinds: the signal of each column.
    """
    time, table = time[np.isfinite(time)], table[np.isfinite(time)]
    if all(np.all(np.diff(time[np.isfinite(x)]) >= 0) for x in table.T):
        order = np.argsort(time, kind="stable")
        time, table = time[order], table[order]
    is_new = np.diff(time, prepend=np.nan) != 0
    merged, rows = np.full((is_new.sum(), len(kinds)), np.nan), np.cumsum(is_new) - 1
    time, intervals, begins = time[is_new], [], [0]
    for kind, source, column in zip(kinds, table.T, merged.T, strict=True):
        column[rows[np.isfinite(source)]] = source[np.isfinite(source)]
        if not len(known := np.flatnonzero(np.isfinite(column))):
            continue
        interval = np.median(np.abs(np.diff(time[known]))) if len(known) > 1 else np.inf
        if kind in ("ctrl", "torque"):
            last = known[np.maximum(np.searchsorted(known, np.arange(len(time)), "right") - 1, 0)]
            limit = np.inf if kind == "ctrl" else max(gap or 0, MAX_INTERVALS * interval)
            column[:] = np.where(time - time[last] <= limit, column[last], np.nan)
            begins.append(known[0])
        else:
            intervals.append((interval, known[0], known[-1]))
    fastest, first, last_row = zip(*intervals or [(np.inf, 0, len(time))], strict=True)
    kept = slice(max(*begins, min(first)), max(last_row) + 1)
    return Merged(time[kept], merged[kept], gap or MAX_INTERVALS * min(fastest))
