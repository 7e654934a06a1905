"""Compile JAX functions to a static library that C programs call, with no C compiler.

`interface` says what a library offers, and `targets` for which processor. `driver` compiles each
function to a program, `entry_points` writes the C functions around those with the help of
`instance.ll`, and `archive` packs the object files.
"""
