"""Compile JAX functions of small arrays to native CPU kernels. See docs/architecture.md."""

from kinegrad.compiler.api import kernel
from kinegrad.compiler.lowering import backend

__all__ = ["backend", "kernel"]
