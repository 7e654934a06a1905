"""`costs.walking`: the cost of following a commanded velocity on two or four legs.

`assembly` checks the arguments, takes the stance and the gait from `dynamics.legged`, and picks
`biped` or `quadruped`. Those choose the weights, and add up the terms in `shared_terms` and their
own. Heights are measured from the `terrain`.
"""
