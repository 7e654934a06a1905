"""Fitting a model to logs. The public names are in `kinegrad.sysid`."""
