"""MuJoCo's soft constraints and contacts, and Newton's method, which solves for their forces.

Equalities, friction loss and limits become `rows`. Contacts are rebuilt from their keys
(`contact_slots`), and act through their `friction_cones` (`contact_response`). `newton` minimises
the cost of all of them, with their `linearization` and, if need be, the `line_search`.
"""
