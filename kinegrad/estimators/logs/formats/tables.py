"""Reads text tables as people save them.

The header line and the separator are those with which the requested columns can be found.
"""

from __future__ import annotations

import csv
import itertools
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import chardet
import numpy as np

from kinegrad import checks
from kinegrad.errors import FileError
from kinegrad.estimators.logs.formats import cells, headers
from kinegrad.estimators.logs.formats.headers import Column
from kinegrad.estimators.logs.formats.series import Selection, Series

_SEPARATORS = ("\t", ";", ",", "|", " ")
_COMMENTS = ("#", "%", "//")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SAMPLE_BYTES = 2**18  # read from the start of a file, to detect its encoding
_PADDING = b"\0\x1a"  # what a power cut, or DOS, leaves at the end of a file
_ZIP_SIGNATURE = b"PK\x03\x04"
_MAX_PREAMBLE_LINES = 1000
_WORD = re.compile(r'"[^"]*"|\d{4}-\d\d-\d\d \d\d:\S+|\S+(?: [\[(][^\])]*[\])])?')
_OPEN_QUOTE = re.compile(r'(?:^|[\t;,| ])"(?:[^"]|"")*$')
_CLOSING_QUOTE = re.compile(r'(?:[^"]|"")*"(?:[\t;,| ]|$)')
_MAX_LINES_IN_CELL = 100
Line = tuple[int, str]


class Table(NamedTuple):
    columns: dict[Column, Series]
    notes: list[str]


class _Header(NamedTuple):
    start: int  # the index of the first line that may hold data
    separator: str
    names: list[str]
    units: list[str] | None = None  # a row of them, if it comes before `start`


def read_table(path: Path, selection: Selection, decimal: str | None) -> Table:
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES).rstrip(_PADDING)
    if sample.startswith(_ZIP_SIGNATURE):
        raise FileError(f"'{path}' is a spreadsheet or an archive, but is not named .xlsx or .npz.")
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise FileError(f"'{path}' is not text. Save it as CSV, in UTF-8.")
    with path.open(encoding=encoding, errors="replace") as text:
        return parse_table(f"'{path}'", _records(enumerate(text, 1)), selection, decimal)


def parse_table(
    name: str, lines: Iterator[Line], selection: Selection, decimal: str | None
) -> Table:
    try:
        return _read(name, lines, selection, decimal)
    except csv.Error as error:
        raise FileError(f"{name} is not a text table: {error}.") from None


def _records(lines: Iterator[Line]) -> Iterator[Line]:
    """The lines, with those joined over which a quoted cell runs. A stray quote joins none."""
    ahead: list[Line] = []
    while record := (ahead.pop(0) if ahead else next(lines, None)):
        number, line = record
        while line.count('"') % 2 and _OPEN_QUOTE.search(line) and not line.startswith(_COMMENTS):
            ahead += itertools.islice(lines, _MAX_LINES_IN_CELL - len(ahead))
            quoted = (k for k, (_, text) in enumerate(ahead) if '"' in text.replace('""', ""))
            if (last := next(quoted, None)) is None or not _CLOSING_QUOTE.match(ahead[last][1]):
                break
            line = "".join([line, *(text for _, text in ahead[: last + 1])])
            line = line[:-1].replace("\n", " ") + line[-1]
            del ahead[: last + 1]
        yield number, line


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


def _header_above(top: list[Line], start: int, separator: str, width: int) -> _Header:
    """For columns that go by number: the names and units just above the data, if there are any."""
    above = (_split(_uncommented(line), separator) for _, line in reversed(top[:start]))
    rows = [row + [""] * width for row in above if any(row[1:]) and not any(row[width:])]
    rows = [row[:width] for row in rows if len(row) >= 2 * width - (separator != " ")]
    has_units = bool(rows) and 2 * sum(map(headers.is_unit, rows[0])) >= sum(map(bool, rows[0]))
    units, names = rows.pop(0) if has_units else None, rows[0] if rows else [""] * width
    return _Header(start, separator, [x or str(k) for k, x in enumerate(names)], units)


def _find_header(name: str, top: list[Line], selection: Selection) -> _Header:
    # The best candidate, for the error message, is the line with most of the wanted columns, then
    # with most fields, then the earliest.
    best: tuple[tuple[int, int], int, list[str]] = ((-1, 0), 0, [])
    header, header_is_uncommented = None, False
    for k, (number, line) in enumerate(top):
        commented = line.lstrip().startswith(_COMMENTS)
        rows = {separator: _split(_uncommented(line), separator) for separator in _SEPARATORS}
        if not commented and (data := [sep for sep, row in rows.items() if _is_data(row)]):
            if header and header.separator in data:
                return header
            if selection.named and all(isinstance(x, int) for x in selection.columns([])):
                return _header_above(top, k, data[0], len(rows[data[0]]))
            continue
        for separator, row in rows.items():
            columns = selection.columns(row)
            count = sum(bool(headers.find_column(row, column)) for column in columns)
            named = not all(isinstance(column, int) for column in columns)
            # A title or a comment may hold the same words, so the last such line counts.
            if named and count == len(columns) > len(selection.clocks):
                if not (commented and header_is_uncommented):
                    header, header_is_uncommented = _Header(k + 1, separator, row), not commented
                break
            best = max(best, ((count, len(row) * (separator != " ")), -number, row))
    if header:
        return header
    _, number, row = best
    if not any(row):
        raise FileError(f"{name} has no header. Add one, or give the columns by number, from 0.")
    absent = [column for column in selection.columns(row) if not headers.find_column(row, column)]
    if not absent:
        raise FileError(f"{name} has no columns called qpos0, qpos1 and so on. Name the columns.")
    problem = checks.unknown_name("column", absent[0], [header.strip() for header in row])
    raise FileError(f"{name}, line {-number}: {problem}{headers.advice_on_time(absent[0])}")


def _column_index(location: str, names: list[str], column: Column) -> int:
    if len(matches := headers.find_column(names, column)) != 1:
        problem = "several columns are called" if matches else "there is no column"
        raise FileError(f"{location}: {problem} {column!r}.")
    return matches[0]


def _is_blank_or_comment(line: str, separator: str) -> bool:
    bare = line.strip()
    return not bare.strip(f'{separator}"\x1a ') or (
        bare.startswith(_COMMENTS) and not bare.startswith(cells.SPREADSHEET_ERRORS)
    )


def _with_units_row(units: list[str | None], row: list[str]) -> list[str | None]:
    stated = (headers.normalized(cell).strip("[]()-") for cell in row)
    return [new or old for new, old in zip(stated, units, strict=True)]


def _is_another_topic(row: list[str], previous: list[str], signals: list[str]) -> bool:
    """Whether a row leaves our signals empty, and fills a cell that our rows leave empty."""
    pairs = zip(row, previous, strict=False)
    return not "".join(signals).strip() and any(x.strip() and not y.strip() for x, y in pairs)


def _read(name: str, lines: Iterator[Line], selection: Selection, decimal: str | None) -> Table:
    top = list(itertools.islice(lines, _MAX_PREAMBLE_LINES))
    start, separator, names, units_row = _find_header(name, top, selection)
    columns, location = selection.columns(names), f"{name}, line {top[max(start - 1, 0)][0]}"
    indices = [_column_index(location, names, column) for column in columns]
    labels, width = [names[k].strip() for k in indices], len(names)
    while not names[width - 1].strip() and width - 1 > max(indices):
        width -= 1
    units = [headers.split_unit(label)[1] for label in labels]
    units = _with_units_row(units, [units_row[k] for k in indices]) if units_row else units
    one_clock, previous = len(selection.clocks) == 1, [""] * width

    parser, values, dated, truncation_error = cells.CellParser(name, decimal), array("d"), None, ""
    for number, line in itertools.chain(top[start:], lines):
        if _is_blank_or_comment(line, separator):
            continue
        if truncation_error:
            raise FileError(truncation_error)
        row = _split(line.partition(" #")[0] if separator == " " else line, separator)
        if len(row) != width and (len(row) < width or any(map(str.strip, row[width:]))):
            truncation_error = (
                f"{name}, line {number} has {len(row)} fields, but the header has {width}."
            )
            if len(row) > width and separator == ",":
                truncation_error += " Numbers with decimal commas need another separator."
            if len(row) > width or line.endswith("\n"):
                raise FileError(truncation_error)
            continue  # a short line is forgiven only if it is the last, and has no line ending
        selected = [row[k] for k in indices]
        if selected[0].strip(" \ufeff") == labels[0] and not labels[0].isdigit():
            continue  # the header again, where files were joined
        if not values and _are_units(selected):
            units = _with_units_row(units, selected)
            continue
        if one_clock and _is_another_topic(row, previous, selected[1:]):
            continue
        previous = row
        if dated is None and not cells.is_missing(selected[0]):
            dated = one_clock and cells.is_date(selected[0])
        if dated:
            values.append(parser.date(selected[0], number))
        first = 1 if dated else 0
        values.extend(parser.row(selected[first:], number, labels[first:]))
    parser.check()
    if not values:
        raise FileError(f"{name} has no rows of numbers.")
    notes = ["The last line is cut short, and is left out."] if truncation_error else []
    units[0] = "date" if dated else units[0]
    by_column = np.frombuffer(values, float).reshape(-1, len(indices)).T[:, :, None]
    return Table(dict(zip(columns, map(Series, by_column, units), strict=True)), notes)
