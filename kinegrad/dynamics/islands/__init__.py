"""Forward dynamics of a scene of many objects, whose contacts are solved island by island.

An island is a set of mechanisms that touch. `blocks.py` cuts the dofs into blocks of six, and
`problem.py` states the solver's cost in those. A native kernel finds the islands (`graph.py`), and
minimises the cost of each (`sparse_newton.py`) with a block-sparse factor (`envelope.py`). XLA
minimises it all at once (`dense_newton.py`). `motion.py` is the driver. Its derivative
differentiates the force residual, whose contact forces are in `wrenches.py`.
"""
