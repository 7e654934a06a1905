"""All the columns of a step's Jacobian at once, sharing what they have in common.

`transition.py` gives A and B. It draws on `accelerations.py`, which applies the implicit function
theorem to the derivatives of `inverse_dynamics.py` and `contacts.py`. Nothing here is
differentiated again: `stepping.py` takes higher derivatives one column at a time.
"""
