"""Reads files of named arrays: NumPy's NPZ, MATLAB's MAT, and Parquet."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kinegrad import checks
from kinegrad.errors import FileError
from kinegrad.estimators.logs.formats import headers
from kinegrad.estimators.logs.formats.headers import Column
from kinegrad.estimators.logs.formats.series import Selection, Series, library_errors

_INDEXED = re.compile(r"(.+)\[(\d+)\]")


def read_npz(path: Path, selection: Selection) -> dict[Column, Series]:
    with path.open("rb") as file, library_errors(path, "an NPZ archive of numbers"):
        return _select(path, np.load(file, allow_pickle=False), selection)


def read_mat(path: Path, selection: Selection) -> dict[Column, Series]:
    with library_errors(path, "a MAT file", "pymatreader"):
        import pymatreader

        variables = {k: x for k, x in pymatreader.read_mat(path).items() if k[:2] != "__"}
    return _select(path, _with_short_names(dict(_leaves("", variables))), selection)


def read_parquet(path: Path, selection: Selection) -> dict[Column, Series]:
    with library_errors(path, "a Parquet file", "pyarrow"):
        import pyarrow.parquet

        table = pyarrow.parquet.read_table(path)
        while any(map(pyarrow.types.is_struct, table.schema.types)):
            table = table.flatten()
        return _select(path, dict(zip(table.column_names, table.columns, strict=True)), selection)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays in MATLAB's structures and cells. The longer axis of a matrix is its time."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}" if name else key, item)
    elif isinstance(value, list) and not all(isinstance(item, int | float) for item in value):
        for k, item in enumerate(value):
            yield from _leaves(f"{name}[{k}]", item)
    elif (array := np.asarray(value)).size > 1:
        yield name, array.T if len(array) < array.shape[-1] else array


def _with_short_names(arrays: dict[str, Any]) -> dict[str, Any]:
    """A field such as `run.q` is also `q`, if nothing else is."""
    short = {name: name.rpartition(".")[2] for name in arrays}
    counts = Counter(short.values())
    return arrays | {x: arrays[name] for name, x in short.items() if counts[x] == 1}


def _select(path: Path, arrays: Mapping[str, Any], selection: Selection) -> dict[Column, Series]:
    names, found, first_date = list(arrays), {}, None
    for column in selection.columns(names):
        name, index = _locate(path, names, column)
        values, unit = _as_rows(arrays[name]), headers.split_unit(name)[1]
        if values.dtype.kind in "Mm" and values.size:
            first_date = values.flat[0] if first_date is None else first_date
            values, unit = (values - first_date) / np.timedelta64(1, "s"), "date"
        if values.dtype.kind not in "biuf" or values.ndim not in (1, 2):
            raise FileError(f"'{path}': '{column}' must be one array of numbers, a row a sample.")
        values = np.array(values.T, float, ndmin=2).T
        if index is not None and index >= values.shape[1]:
            raise FileError(f"'{path}': '{name}' has {values.shape[1]} columns, numbered from 0.")
        found[column] = Series(values if index is None else values[:, [index]], unit)
    return found


def _locate(path: Path, names: list[str], column: Column) -> tuple[str, int | None]:
    """The array that holds a column, and the column's index if it is only a part of that array."""
    if isinstance(column, int) and len(names) == 1:
        return names[0], column
    matches, index = headers.find_column(names, column), None
    if not matches and (indexed := _INDEXED.fullmatch(str(column))):
        matches, index = headers.find_column(names, indexed[1]), int(indexed[2])
    if not matches:
        problem = checks.unknown_name("array", column, names)
        raise FileError(f"'{path}': {problem}{headers.advice_on_time(column)}")
    if len(matches) > 1:
        raise FileError(f"'{path}': several arrays are called {column!r}.")
    return names[matches[0]], index


def _as_rows(column: Any) -> np.ndarray:
    """An array. Parquet's lists of one length become its rows, with NaN for a null."""
    array = np.asarray(column)
    lists = [x for x in array if isinstance(x, np.ndarray)] if array.dtype == object else []
    if len({x.shape for x in lists}) != 1:
        return array
    return np.array([np.full(lists[0].shape, np.nan) if x is None else x for x in array])
