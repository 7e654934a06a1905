"""Collision detection: which geoms may touch, and the points at which they do.

`pairs` lists the geom pairs at load, and `pair_blocks` arranges them in a hierarchy. In each step,
`detection` passes them through the `broad_phase` and the `narrow_phase`, which calls the
`colliders`, and stores one of the `keys` for each contact point.
"""
