"""Reads a workbook's sheet as a text table, so that titles and rows of units mean the same."""

from __future__ import annotations

import datetime
from pathlib import Path
from typing import Any

from kinegrad import checks
from kinegrad.errors import FileError
from kinegrad.estimators.logs.formats.series import Selection, library_errors
from kinegrad.estimators.logs.formats.tables import Table, parse_table

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_spreadsheet(
    path: Path, selection: Selection, decimal: str | None, sheet: str | None
) -> Table:
    """Read the named sheet, or else the only one that has the columns."""
    with library_errors(path, "a spreadsheet", "python-calamine"):
        import python_calamine

        with python_calamine.CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise FileError(
                    f"'{path}': {checks.unknown_name('sheet', sheet, book.sheet_names)}"
                )
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
                for name in ([sheet] if sheet else book.sheet_names)
            }
    tables, errors = {}, []
    for name, rows in sorted(sheets.items(), key=lambda item: -len(item[1])):
        lines = enumerate(("\t".join(map(_as_text, row)) + "\n" for row in rows), 1)
        try:
            tables[name] = parse_table(f"'{path}', sheet '{name}'", lines, selection, decimal)
        except FileError as error:
            errors.append(error)
    if len(tables) > 1:
        raise FileError(
            f"'{path}' has these columns in the sheets {', '.join(tables)}. Give sheet=."
        )
    if not tables:
        raise errors[0]  # that of the longest sheet
    return next(iter(tables.values()))


def _as_text(cell: Any) -> str:
    if isinstance(cell, datetime.time):
        cell = datetime.datetime.combine(datetime.date(2000, 1, 1), cell)
    elif type(cell) is datetime.date:  # a time stamp that falls on midnight
        cell = datetime.datetime.combine(cell, datetime.time())
    elif isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    return " ".join(str(cell).split())
