"""Compile JAX functions of small arrays to native CPU kernels. See docs/architecture.md."""

from kinegrad.compiler.api import kernel, partial_jvp, reads
from kinegrad.compiler.lowering import backend

__all__ = ["backend", "kernel", "partial_jvp", "reads"]
