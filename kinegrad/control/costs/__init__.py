"""Cost terms, and their quadratic expansion. The public names are in `kinegrad.costs`.

`terms` defines what a cost is, `library` holds the ready-made terms, `expansion` differentiates a
cost for the solvers, `defaults` builds the cost of reaching a goal, and `walking` that of a gait.
"""
