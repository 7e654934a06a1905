"""Finds a column by its name, and the unit that its header states."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

from kinegrad.errors import FileError

Column = str | int
SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "\u03bcs", "usec", "micros", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nsec", "nanoseconds"), 1e-9),
    **dict.fromkeys(("min", "minutes"), 60.0),
    **dict.fromkeys(("h", "hours"), 3600.0),
}
_AMOUNTS = {
    **dict.fromkeys(("deg", "degree", "degrees", "°", "º"), math.pi / 180),
    **dict.fromkeys(("rev", "turns"), 2 * math.pi),
    **dict.fromkeys(("mm", "mrad", "mnm", "nmm"), 1e-3),
    **dict.fromkeys(("cm", "ncm"), 1e-2),
}
_RATES = ("/s", "/sec", "_s", "_sec", "_per_s", "_per_sec", "/s2", "/s^2", "/s²")
_TO_SI = {
    **{unit + per: x for unit, x in _AMOUNTS.items() for per in ("", *_RATES)},
    **{unit + per: 1.0 for unit in ("rad", "m") for per in _RATES},
    **{"rad": 1.0, "nm": 1.0, "rpm": math.pi / 30, "dps": math.pi / 180},
}
_SI = re.compile(r"(rad(ians?)?|m|met(er|re)s?|n|nm|n-m|a|v|t|-)?(/s(ec)?(\^?2|²)?)?")
_BRACKETED = re.compile(r"(.*?)\s*[\[(]\s*([^\[\]()]*[^\d\s\[\]()][^\[\]()]*?)\s*[\])]")
_SUFFIXES = "|".join(map(re.escape, sorted((SECONDS | _TO_SI).keys() - {"min", "h"})))
_SUFFIXED = re.compile(rf"(.*?)(?:\s*/\s*|\s+in\s+|[_ ]|(?=[°º]))({_SUFFIXES})")


def normalized(text: str) -> str:
    """The text without quotes, letter case or extra spaces."""
    return " ".join(text.strip().strip("\"'").casefold().split())


def split_unit(header: str) -> tuple[str, str | None]:
    """`time [ms]`, `time (ms)`, `time/ms` and `time_ms` are all ("time", "ms")."""
    header = normalized(header)
    match = _BRACKETED.fullmatch(header) or _SUFFIXED.fullmatch(header)
    return (match[1], match[2]) if match else (header, None)


def is_unit(cell: str) -> bool:
    """Whether a cell is a known unit, other than a letter that may as well name a column."""
    unit = normalized(cell).strip("[]()")
    return unit in SECONDS or unit in _TO_SI


def advice_on_time(column: Column) -> str:
    return " If the file has no times, give its rate." * (column == "time")


def find_column(headers: Sequence[str], column: Column) -> list[int]:
    """The indices of the headers that match best: exactly, in any case, or without their unit."""
    if isinstance(column, int):
        return [column] if 0 <= column < len(headers) else []
    wanted = normalized(column)
    tests = (
        lambda h: h.strip() == column,
        lambda h: normalized(h) == wanted,
        lambda h: split_unit(h)[0] == wanted,
        lambda h: normalized(h) == f"__{wanted}",  # PlotJuggler's time
    )
    matches = ([k for k, header in enumerate(headers) if test(header)] for test in tests)
    return next(filter(None, matches), [])


def numbered(headers: Sequence[str], stem: str) -> list[str]:
    """The headers such as `qpos`, `qpos0`, `qpos_1` or `qpos[2]`, in order of their numbers."""
    pattern = re.compile(rf"{stem}[ _.\[]?(\d*)\]?")
    matches = ((pattern.fullmatch(split_unit(header)[0]), header) for header in headers)
    ordered = sorted((int(m[1] or 0), header.strip()) for m, header in matches if m)
    for (before, first), (after, second) in itertools.pairwise(ordered):
        if after > before + 1:
            raise FileError(
                f"The log has the columns {first} and {second}, but none between. Add those, or "
                f"say which element each {stem} column belongs to."
            )
    return [header for _, header in ordered]


def to_si(unit: str | None) -> float | None:
    """The factor that converts a measurement or an input to SI, or None for an unknown unit."""
    unit = re.sub(r"[\s·*.]", "", unit or "")
    return 1.0 if _SI.fullmatch(unit) else _TO_SI.get(unit)
