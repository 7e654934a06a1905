"""Estimating the state as it happens. The public names are in `kinegrad.filters`."""
