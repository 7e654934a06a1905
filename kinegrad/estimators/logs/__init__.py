"""Measured data: reading it, cleaning it, and matching it to a model."""
