"""What a static library offers to C: an instance with memory, and functions on it.

All that an instance remembers lies in *channels*. A channel is a triple buffer with one writer and
at most one reader, so neither ever waits for the other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any


class ErrorCode(IntEnum):
    """The negative results of a library's functions."""

    NULL_ARGUMENT = -1
    UNKNOWN_NAME = -2
    WRONG_SIZE = -3
    INVALID_VALUE = -4
    FIXED_AT_EXPORT = -5


@dataclass(frozen=True, eq=False)
class Channel:
    """initial: a pytree of arrays. is_episodic: whether `reset` puts that back."""

    initial: Any
    is_episodic: bool = True


@dataclass(frozen=True, eq=False)
class CFunction:
    """`int name(instance, const double *input..., double *output...)`.

    body: takes the values of `keeps`, those of `follows`, and the inputs. It returns the new values
        of `keeps` if it `updates` them, the outputs, and the int32 result, in one tuple. It is
        traced with x64 on, and inputs and outputs are float64 vectors.
    inputs: their lengths.
    keeps: the channels whose writer it is. Functions that share one must not run at once.
    follows: those whose reader it is.
    """

    body: Callable[..., tuple[Any, ...]]
    inputs: Sequence[int] = ()
    keeps: Sequence[Channel] = ()
    follows: Sequence[Channel] = ()
    updates: bool = True
    uses_threads: bool = False  # at most one function of a library may


@dataclass(frozen=True, eq=False)
class NamedValues:
    """The vectors that `set` and `get` find by name. A mutex keeps those calls apart.

    sizes: by name. scalable: the names for which `set` also takes one number for all entries.
    assign: has two inputs, (the name's index, the count) and the values padded to the longest.
    fetch: has the first of those inputs, and outputs the padded values.
    """

    sizes: Mapping[str, int]
    scalable: frozenset[str]
    assign: CFunction
    fetch: CFunction


@dataclass(frozen=True, eq=False)
class LibraryInterface:
    functions: Mapping[str, CFunction]
    values: NamedValues | None = None
