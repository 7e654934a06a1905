"""The signed distance of two convex shapes, and the points that realise it.

`separation` searches for the normal, with `gjk`, `epa` and `normal_equations`. `witness_points`
names the features that touch there, and rebuilds the points from that name, differentiably.
"""
