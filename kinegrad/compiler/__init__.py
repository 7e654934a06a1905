"""Compile JAX functions of small arrays to native CPU kernels.

The folders are the stages, and each imports only earlier ones: `frontend`, `ir`, `rules`, `passes`
and `cpu` make kernels, `programs` joins kernels into one native program, and `libraries` joins
programs into a static library for C. Below them all lie `errors`, `memo`, `hashing`, `cache` and
`progress`. Above them, `api` defines `kernel` by way of `primitive` and `lowering`, `executables`
compiles and caches whole calls under keys from `static_data`, and `snapshots` converts closures.
See docs/architecture.md.
"""

from kinegrad.compiler.api import kernel
from kinegrad.compiler.lowering import backend

__all__ = ["backend", "kernel"]
