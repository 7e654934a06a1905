"""What a robot's model says about how it walks, for costs and environments alike.

`stances.standing_legs` finds the `legs` and the pose to walk in, and `gaits.natural_gait` the clock
that the feet swing to. The analysis uses NumPy (`posed_system`), so it compiles nothing.
"""
