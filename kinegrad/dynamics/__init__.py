"""MuJoCo's physics in JAX. The public names are those of the `kinegrad` package."""
