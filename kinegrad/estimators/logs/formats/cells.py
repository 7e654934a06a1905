"""Parses the cells of a text table as numbers or dates, in memory linear in their count."""

from __future__ import annotations

import math
import re
from datetime import UTC, datetime

from kinegrad.errors import FileError

SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!")
_MISSING = {"", "-", "--", "na", "n/a", "null", "none", "nan", "-nan(ind)", "nan(ind)"}
_MISSING |= {error.casefold() for error in SPREADSHEET_ERRORS}
_GROUPED_THOUSANDS = {",": re.compile(r"[+-]?[1-9]\d{0,2}(?:[. ']\d{3})+(?:,\d*)?")}
_GROUPED_THOUSANDS["."] = re.compile(r"[+-]?[1-9]\d{0,2}(?:[, ']\d{3})+(?:\.\d*)?")
_OTHER_MARK = {".": ",", ",": "."}
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # its mark may be decimal or group thousands
_DATE = re.compile(r"(\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d(?::\d\d)?)(?:[.,](\d+))?\s*(.*)")
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})


class CellParser:
    """Reads the cells of one file, and finds out which decimal mark it uses."""

    def __init__(self, name: str, decimal: str | None) -> None:
        self.name, self.decimal, self.decimal_is_given = name, decimal, decimal is not None
        self.ambiguous: dict[str, str] = {}  # for each mark, a cell where it may group thousands
        self.origin: tuple[datetime, float] | None = None  # the first date, and its fraction [s]

    def row(self, cells: list[str], line: int, headers: list[str]) -> list[float]:
        try:
            if self.decimal == ".":
                return list(map(float, cells))
            if self.decimal == "," and "." not in "".join(cells):
                return [float(cell.replace(",", ".")) for cell in cells]
        except ValueError:
            pass
        named = zip(cells, headers, strict=True)
        return [self._cell(cell, f"line {line}, column '{header}'") for cell, header in named]

    def _cell(self, cell: str, location: str) -> float:
        text = cell.translate(_TYPOGRAPHY).strip().strip('"')
        if text.casefold() in _MISSING:
            return math.nan
        where, mark = f"{self.name}, {location}: '{cell.strip():.40}'", self.decimal
        if _AMBIGUOUS.fullmatch(text) and not self.decimal_is_given:
            mark = text[-4]
            self.ambiguous.setdefault(mark, where)
        elif marks := re.findall("[.,]", text):
            # A mark that repeats can only group thousands.
            inferred = marks[-1] if marks.count(marks[-1]) == 1 else _OTHER_MARK[marks[-1]]
            mark = mark if self.decimal_is_given else inferred
        digits = text
        if mark and _GROUPED_THOUSANDS[mark].fullmatch(text):
            digits = re.sub(f"[^\\d{mark}+-]", "", text)
        elif not mark and _GROUPED_THOUSANDS["."].fullmatch(text):
            digits = re.sub("[ ']", "", text)
        try:
            value = float(digits.replace(",", ".") if mark == "," and "." not in digits else digits)
        except ValueError:
            advice = "Correct it, or leave the cell empty."
            if re.search(r"\d:\d", text):
                advice = "Give times as numbers, or as ISO dates such as 2024-03-01T12:00:00.250."
            raise FileError(f"{where} is not a number. {advice}") from None
        if mark and (mark in text) and (self.decimal_is_given or not _AMBIGUOUS.fullmatch(text)):
            self.decimal = self.decimal or mark
        if (mark != self.decimal and self.decimal) or (self.decimal == "," and "." in digits):
            raise self._mixed_marks_error(where)
        return value

    def _mixed_marks_error(self, where: str) -> FileError:
        return FileError(
            f"{where} does not fit the decimal mark '{self.decimal}' of the other numbers. Use one "
            "mark throughout or, if this one groups thousands, give decimal=."
        )

    def check(self) -> None:
        """Raise if a number is ambiguous. A point is decimal unless the file uses commas."""
        if self.decimal and (where := self.ambiguous.get(_OTHER_MARK[self.decimal])):
            raise self._mixed_marks_error(where)
        if not self.decimal and (where := self.ambiguous.get(",")):
            raise FileError(
                f"{where} may have a decimal comma or a thousands separator. Say which mark is "
                'decimal, with decimal="," or decimal=".".'
            )

    def date(self, cell: str, line: int) -> float:
        """Seconds since the first date, to the nanosecond."""
        text = cell.strip()
        if text.casefold() in _MISSING:
            return math.nan
        try:
            whole, fraction, zone = _DATE.fullmatch(text).groups()  # type: ignore[union-attr]
            moment = datetime.fromisoformat(whole + zone.upper().replace("UTC", "Z"))
        except (AttributeError, ValueError):
            raise FileError(
                f"{self.name}, line {line}: '{text:.40}' is not an ISO date, such as "
                "2024-03-01T12:00:00.250, as the first row's time is."
            ) from None
        moment, subsecond = moment.replace(tzinfo=moment.tzinfo or UTC), float(f"0.{fraction or 0}")
        if self.origin is None:
            self.origin = moment, subsecond
        first, first_subsecond = self.origin
        return round((moment - first).total_seconds() + (subsecond - first_subsecond), 9)


def is_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell.strip()))


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in _MISSING


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+\u2212-]?[.,]?\d[\d.,]*(?:[eE][+-]?\d+)?", cell.strip()))
