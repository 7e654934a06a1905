"""Hash nested data by its content."""

from __future__ import annotations

import functools
import hashlib
from typing import Any

import numpy as np

_dtype_text = functools.cache(repr)


def content_hash(*parts: object) -> str:
    """The SHA-256, in hexadecimal, of tuples, lists and dictionaries of arrays and other values.

    An object with a `digest` attribute is represented by that, and any other by its `repr`.
    """
    return hashlib.sha256(_serialize(parts).encode()).hexdigest()


def _serialize(x: Any) -> str:
    if type(x) is int:
        return repr(x)
    if isinstance(x, np.dtype):
        return _dtype_text(x)
    if hasattr(x, "digest"):
        return str(x.digest)
    if isinstance(x, dict):
        return _serialize(list(x.items()))
    if isinstance(x, tuple | list):
        return "(" + ",".join(map(_serialize, x)) + ")"
    if isinstance(x, np.ndarray):  # `repr` would leave out the middle of a large one
        return f"{x.dtype}{x.shape}{hashlib.sha256(x.tobytes()).hexdigest()}"
    return repr(x)
