"""Costs and trajectory optimisers. The public names are in `kinegrad.costs` and `kinegrad.mpc`."""
