"""System identification: fitting a model to logs. The public names are in `kinegrad.sysid`.

`fitting.py` and `regression.py` are the drivers. Each of `least_squares/`, `multiple_shooting/`,
`arms/`, `diagnosis/` and `results/` imports only the folders before it.
"""
