"""The static data of pytrees, as text that means the same in every process, and as bytes.

Together with this package's source, the text says all that a function of this package can read of
that data. So there is none for data that holds anybody else's code.
"""

from __future__ import annotations

import dataclasses
import enum
import io
import pickle
import sys
import types
from typing import Any

import jax
import numpy as np

from kinegrad.compiler.hashing import content_hash

_PACKAGE = __name__.partition(".")[0]
_PLAIN = (type(None), bool, int, float, str)
_CONTAINERS = (type(None), tuple, list, dict, jax.tree_util.Partial)


class ForeignDataError(Exception):
    """The data holds something that this package's source does not define."""


class StaticData:
    """Raises `ForeignDataError` unless `data` is made of plain values and this package's own.

    An object with a `digest` is represented by that, as in `content_hash`.
    """

    def __init__(self, data: Any) -> None:
        self._by_digest: dict[str, Any] = {}
        self.digest = content_hash(self._describe(data))

    def _describe(self, x: Any) -> Any:
        kind = type(x)
        if kind in _PLAIN or isinstance(x, np.dtype | np.number | np.bool_):
            return repr(x)
        if kind in (tuple, list, dict):
            return kind.__name__, *map(self._describe, x.items() if kind is dict else x)
        if kind is jax.tree_util.PyTreeDef:
            return "tree", self._describe(x.node_data()), *map(self._describe, x.children())
        if isinstance(x, type | types.FunctionType):
            return repr(x) if x in _CONTAINERS else _own_name(x)
        name = _own_name(kind)
        if hasattr(x, "digest"):
            self._by_digest[x.digest] = x
            return name, x.digest
        if isinstance(x, enum.Enum):
            return name, self._describe(x.value)
        if isinstance(x, tuple):
            return name, *map(self._describe, x)
        if dataclasses.is_dataclass(x):
            return name, *(self._describe(getattr(x, f.name)) for f in dataclasses.fields(x))
        raise ForeignDataError

    def dumps(self, result: Any) -> bytes:
        """Pickle what was computed from the data, with references to its objects that have digests.

        Those are large, and may hold more than their digest covers.
        """
        known = self._by_digest
        if not StaticData(result)._by_digest.keys() <= known.keys():
            raise ForeignDataError

        class DigestPickler(pickle.Pickler):
            def persistent_id(self, x: Any) -> str | None:
                return x.digest if type(x) in map(type, known.values()) else None

        DigestPickler(file := io.BytesIO()).dump(result)
        return file.getvalue()

    def loads(self, stored: bytes) -> Any:
        """The inverse of `dumps`, for equal data in any process."""
        known = self._by_digest

        class DigestUnpickler(pickle.Unpickler):
            def persistent_load(self, digest: str) -> Any:
                return known[digest]

        return DigestUnpickler(io.BytesIO(stored)).load()


def _own_name(x: Any) -> str:
    """The name of a class or function that this package defines, at the top of a module."""
    module = str(x.__module__)
    found: Any = sys.modules.get(module)
    for name in x.__qualname__.split("."):
        found = getattr(found, name, None)
    if module.partition(".")[0] != _PACKAGE or found is not x:
        raise ForeignDataError
    return f"{module}.{found.__qualname__}"
