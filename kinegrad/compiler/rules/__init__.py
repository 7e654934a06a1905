"""The rules that turn each JAX primitive into scalar operations. Importing registers them."""

from kinegrad.compiler.rules import (
    control,
    elementwise,
    factors,
    indexing,
    linalg,
    reductions,
    shapes,
)

__all__ = ["control", "elementwise", "factors", "indexing", "linalg", "reductions", "shapes"]
