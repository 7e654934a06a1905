"""Turns the words of `kinegrad identify`'s flags into the arguments of `read_log` and `fit`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kinegrad import checks
from kinegrad.errors import ArgumentError
from kinegrad.estimators import unknowns


def column(word: str) -> str | int:
    return int(word) if word.isdecimal() else word


def _in_order_or_by_name(
    words: Sequence[str] | None, in_order: Callable[[str], Any], by_name: Callable[[str], Any]
) -> Any:
    if not words:
        return None
    if not any("=" in word for word in words):
        return [in_order(word) for word in words]
    if not all("=" in word for word in words):
        raise ArgumentError(f"Give all of {' '.join(words)} as NAME=..., or none.")
    return {name: by_name(text) for name, text in (word.split("=", 1) for word in words)}


def columns(words: Sequence[str] | None) -> Any:
    """For the words of one signal's flag."""
    return _in_order_or_by_name(words, column, lambda text: [*map(column, text.split(","))])


def _number(flag: str, word: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise ArgumentError(f"{flag} takes numbers, not '{word}'.") from None


def zero(words: Sequence[str] | None) -> Any:
    return _in_order_or_by_name(words, *[lambda word: _number("--zero", word)] * 2)


def gear(words: Sequence[str] | None) -> Any:
    def by_joint(text: str) -> Any:
        if ":" not in text:
            return _number("--gear", text)
        return {k: _number("--gear", x) for k, _, x in (y.rpartition(":") for y in text.split(","))}

    rows = _in_order_or_by_name(
        words, lambda x: [_number("--gear", y) for y in x.split(",")], by_joint
    )
    if not isinstance(rows, list):
        return rows
    if any(len(row) not in (1, len(rows)) for row in rows):
        raise ArgumentError(f"--gear needs 1 or {len(rows)} numbers for each of its motors.")
    units = np.eye(len(rows))
    matrix = [row if len(row) > 1 else row * x for row, x in zip(rows, units, strict=True)]
    return np.array(matrix) if len(rows) > 1 else rows[0][0]


def _by_param(flag: str, words: Sequence[str], params: Sequence[str]) -> dict[str, Any]:
    """For each word PARAM=A or PARAM=A,B, the number or the pair."""
    found = {}
    for param, _, text in (word.rpartition("=") for word in words):
        if param not in params:
            raise checks.unknown_name(f"word of --params, for {flag},", param or text, params)
        values = tuple(_number(flag, x) if x else None for x in text.split(","))
        found[param] = values if len(values) > 1 else values[0]
    return found


def params(
    words: Sequence[str], priors: Sequence[str], bounds: Sequence[str]
) -> list[unknowns.Unknown]:
    given = {
        "prior": _by_param("--prior", priors, words),
        "bounds": _by_param("--bounds", bounds, words),
    }
    return [_unknown(word, {k: x[word] for k, x in given.items() if word in x}) for word in words]


def _unknown(word: str, options: dict[str, Any]) -> unknowns.Unknown:
    field, _, listed = word.partition(":")
    names = listed.split(",") if listed else []
    if field == "bias":
        return unknowns.bias(listed, **options)
    if word == "delay":
        return unknowns.delay(**options)
    if field != "inertia":
        return unknowns.param(field, names or None, **options)
    if "bounds" in options:
        raise ArgumentError("An inertia takes no --bounds. Give it a --prior, or bound body_mass.")
    return unknowns.inertia(*names, **options)
