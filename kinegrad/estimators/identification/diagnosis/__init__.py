"""Judges whether a fitted model explains its logs and, if it does not, looks for the cause."""
