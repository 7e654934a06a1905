"""Compile a whole function, with its kernels and all that lies between them, to one native program.

A kernel unrolls its arrays. A program keeps them in memory, in one arena that is laid out at
compile time, so its code does not grow with them. `builder` and the `*_rules` turn equations into
`steps`, `liveness` and `arena` place their buffers, `routines` and `codegen` write LLVM IR, and
`driver` runs these stages.
"""
