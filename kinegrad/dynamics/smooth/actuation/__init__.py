"""Actuators: their transmissions, their laws of force and activation, and their limits."""
