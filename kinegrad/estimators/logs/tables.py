"""Text tables as people save them. The names that are asked for settle the header and separator."""

from __future__ import annotations

import codecs
import csv
import itertools
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kinegrad import checks
from kinegrad.errors import FileError
from kinegrad.estimators.logs import cells, headers
from kinegrad.estimators.logs.headers import Column

_SEPARATORS = ("\t", ";", ",", "|", " ")
_COMMENTS = ("#", "%", "//")
_LONGEST_PREAMBLE = 1000  # lines
_WORD = re.compile(r'"[^"]*"|\d{4}-\d\d-\d\d \d\d:\S+|\S+(?: [\[(][^\])]*[\])])?')
Line = tuple[int, str]


class Table(NamedTuple):
    columns: list[Column]
    values: np.ndarray  # one column for each. The first is the time.
    units: list[str | None]
    notes: list[str]


def read_table(
    path: Path, wanted: Callable[[Sequence[str]], list[Column]], decimal: str | None
) -> Table:
    """wanted: the columns to read, given the headers."""
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith(b"PK\x03\x04"):
        raise FileError(f"'{path}' is a spreadsheet or an archive. Save it as CSV.")
    encoding = "utf-8-sig"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-32" if start == codecs.BOM_UTF32_LE else "utf-16"
    elif b"\0" in start[:2]:
        encoding = "utf-16-le" if start[0] else "utf-16-be"
    fallback = "cp1252" if encoding == "utf-8-sig" else encoding
    for codec, errors in ((encoding, "strict"), (fallback, "replace")):
        try:
            with path.open(encoding=codec, errors=errors) as text:
                return _read(f"'{path}'", enumerate(text, 1), wanted, decimal)
        except UnicodeError:
            continue
        except csv.Error as error:
            raise FileError(f"'{path}' is not a text table: {error}.") from None
    raise FileError(f"'{path}' is not text. Save it as CSV, in UTF-8.")


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        simple = not any(mark in line for mark in '":[(')
        return line.split() if simple else [word.strip('"') for word in _WORD.findall(line)]
    if '"' in line:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return line.rstrip("\n").split(separator)


def _uncommented(line: str) -> str:
    return line.strip(" \n\ufeff").lstrip("#%/").lstrip(" ")


def _is_data(row: list[str]) -> bool:
    return sum(cells.is_number(x) or cells.is_date(x) for x in row) >= max(len(row) / 2, 2)


def _are_units(row: list[str]) -> bool:
    numeric = any(cells.is_number(x) or cells.is_date(x) for x in row)
    return not numeric and not all(map(cells.is_missing, row))


def _find_header(
    name: str, top: list[Line], wanted: Callable[[Sequence[str]], list[Column]]
) -> tuple[int, str, list[str]]:
    """The index in `top` of the line after the header, the separator, and the headers."""
    # For the error: the line with most of the wanted columns, then most fields, then the earliest.
    best: tuple[tuple[int, int], int, list[str]] = ((-1, 0), 0, [])
    found, settled = None, False
    for k, (number, line) in enumerate(top):
        commented = line.lstrip().startswith(_COMMENTS)
        rows = {separator: _split(_uncommented(line), separator) for separator in _SEPARATORS}
        if not commented and (data := [sep for sep, row in rows.items() if _is_data(row)]):
            if found and found[1] in data:
                return found
            if all(isinstance(column, int) for column in wanted([])):
                return k, data[0], [str(place) for place in range(len(rows[data[0]]))]
            continue
        for separator, row in rows.items():
            columns = wanted(row)
            count = sum(bool(headers.places(row, column)) for column in columns)
            named = not all(isinstance(column, int) for column in columns)
            # A title or a comment may hold the same words, so the last such line counts.
            if named and count == len(columns) > 1:
                if not (commented and settled):
                    found, settled = (k + 1, separator, row), not commented
                break
            best = max(best, ((count, len(row) * (separator != " ")), -number, row))
    if found:
        return found
    _, number, row = best
    if not any(row):
        raise FileError(f"{name} has no header. Add one, or give the columns by number, from 0.")
    absent = [column for column in wanted(row) if not headers.places(row, column)]
    if not absent:
        raise FileError(f"{name} has no columns called qpos0, qpos1 and so on. Name the columns.")
    problem = checks.unknown_name("column", absent[0], [header.strip() for header in row])
    raise FileError(f"{name}, line {-number}: {problem}")


def _read(
    name: str,
    lines: Iterator[Line],
    wanted: Callable[[Sequence[str]], list[Column]],
    decimal: str | None,
) -> Table:
    top = list(itertools.islice(lines, _LONGEST_PREAMBLE))
    start, separator, names = _find_header(name, top, wanted)
    columns, chosen = wanted(names), []
    for column in columns:
        if len(found := headers.places(names, column)) != 1:
            problem = "several columns are called" if found else "there is no column"
            raise FileError(f"{name}, line {top[max(start - 1, 0)][0]}: {problem} {column!r}.")
        chosen += found
    labels, width = [names[k].strip() for k in chosen], len(names)
    while not names[width - 1].strip() and width - 1 > max(chosen):
        width -= 1
    units = [headers.split_unit(label)[1] for label in labels]

    numbers, values, dated, short = cells.Numbers(name, decimal), array("d"), None, ""
    for number, line in itertools.chain(top[start:], lines):
        bare = line.strip()
        if not bare.strip(f'{separator}"\x1a ') or (
            bare.startswith(_COMMENTS) and not bare.startswith(cells.SPREADSHEET_ERRORS)
        ):
            continue
        if short:
            raise FileError(short)
        row = _split(line.partition(" #")[0] if separator == " " else line, separator)
        if len(row) != width and (len(row) < width or any(map(str.strip, row[width:]))):
            short = f"{name}, line {number} has {len(row)} fields, but the header has {width}."
            if len(row) > width and separator == ",":
                short += " Numbers with decimal commas need another separator."
            if len(row) > width or line.endswith("\n"):
                raise FileError(short)
            continue
        picked = [row[k] for k in chosen]
        if picked[0].strip(" \ufeff") == labels[0] and not labels[0].isdigit():
            continue  # the header again, where files were joined
        if not values and _are_units(picked):
            stated = (headers.plain(cell).strip("[]()-") for cell in picked)
            units = [new or old for new, old in zip(stated, units, strict=True)]
            continue
        if dated is None and not cells.is_missing(picked[0]):
            dated = cells.is_date(picked[0])
        if dated:
            values.append(numbers.date(picked[0], number))
        first = 1 if dated else 0
        values.extend(numbers.row(picked[first:], number, labels[first:]))
    numbers.check()
    if not values:
        raise FileError(f"{name} has no rows of numbers.")
    notes = ["The last line is cut short, and is left out."] if short else []
    units[0] = "date" if dated else units[0]
    return Table(columns, np.frombuffer(values, float).reshape(-1, len(chosen)), units, notes)
