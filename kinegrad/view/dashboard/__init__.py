"""The live view: a page on which to watch a controller, tune it and push its robot.

`session.py` runs the threads, `plant.py` simulates, and `page.py` puts the other files together.
"""
