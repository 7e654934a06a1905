"""What `read_log` asks of a reader, and what it gets back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kinegrad.errors import ArgumentError, FileError
from kinegrad.estimators.logs.formats import headers
from kinegrad.estimators.logs.formats.headers import Column
from kinegrad.estimators.logs.log import SIGNALS


class Series(NamedTuple):
    values: np.ndarray  # (N, k)
    unit: str | None = None  # as the file states it. "date" is seconds from the first date.
    time: np.ndarray | None = None  # (N,) [s], where the file gives each series its own


class Selection(NamedTuple):
    """The columns to read."""

    clocks: list[Column]  # those of time
    named: dict[str, Any]  # each signal's, as the caller gave them

    def signals(self, names: Sequence[str]) -> dict[str, Any]:
        """Those that were named, or else those of `names` that are `qpos0`, `qpos1` and so on."""
        return self.named or {k: found for k in SIGNALS if (found := headers.numbered(names, k))}

    def columns(self, names: Sequence[str]) -> list[Column]:
        groups = (
            (kind, group)
            for kind, x in self.signals(names).items()
            for group in (x.values() if isinstance(x, Mapping) else [x])
        )
        return list(dict.fromkeys([*self.clocks, *(c for x in groups for c in listed(*x))]))


def listed(kind: str, columns: Any) -> list[Column]:
    items = list(columns) if isinstance(columns, list | tuple | range) else [columns]
    if not items or not all(isinstance(item, str | int) for item in items):
        raise ArgumentError(f"{kind} must name columns, by header or number, not {columns!r:.60}.")
    return items


@contextlib.contextmanager
def library_errors(path: Path, kind: str, packages: str = "") -> Iterator[None]:
    """Turn the absence of a library, or its failure on a file, into a `FileError`."""
    try:
        yield
    except ImportError:
        raise FileError(f"'{path}' is {kind}, which needs: pip install {packages}") from None
    except (ArgumentError, MemoryError):
        raise
    except Exception as error:  # each library has exceptions of its own, and lets others through
        raise FileError(f"'{path}' is not {kind}, or is damaged: {error}") from error
